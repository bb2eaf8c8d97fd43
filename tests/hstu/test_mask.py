"""The kernels' mask and their walks over tiles, run as plain Python over every small case."""

import itertools
import sys
import types
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from moda_backends.hstu import kernels
from tests.hstu import harness as hstu

TABLE = {  # n=8, c=2, t=2
    (True, 0): "xxxxxx.. xxxxxx.. xxx..... xxxx.... xxxxx... xxxxxx.. xxxxxxx. xxxxxx.x",
    (True, 2): "xxxxxx.. xxxxxx.. xxx..... xxxx.... ..xxx... ...xxx.. ....xxx. ....xx.x",
    (False, 0): "xxxxxxxx xxxxxxxx xxxxxxxx xxxxxxxx xxxxxxxx xxxxxxxx xxxxxxx. xxxxxx.x",
}


@pytest.mark.parametrize(("causal", "window"), TABLE)
def test_the_reference_mask(causal, window):
    seen = hstu.mask(8, 2, 2, window, 0, causal).tolist()
    assert " ".join("".join(".x"[x] for x in row) for row in seen) == TABLE[causal, window]


@pytest.fixture(scope="module")
def plain():
    """The module with NumPy for Triton, which is a hundred times as fast as the interpreter."""
    names = ("where", "minimum", "maximum", "min", "max", "zeros_like")
    tl = types.SimpleNamespace(**{name: getattr(np, name) for name in names})
    tl.tensor = tl.tuple = tl.constexpr = object
    tl.cdiv = lambda count, step: -(-count // step)
    triton = types.SimpleNamespace(jit=lambda function: function, language=tl)
    source = Path(kernels.__file__).with_name("mask.py").read_text()
    module = types.ModuleType("plain")
    with mock.patch.dict(sys.modules, {"triton": triton, "triton.language": tl}):
        exec(source, vars(module))
    return module


def rules(causal):
    for length in (1, 6, 13):
        options = ((0, 1, 5, 13), (0, 1, 4, 8), (0, 1, 3, 20), (0, 1, 4))
        for targets, context, window, full in itertools.product(*options):
            if targets <= length and (window or not full):
                yield length, targets, context, window, full, causal


def rule_for(plain, length, targets, context, window, full, causal):
    return plain.rule_for(length, targets, context, window or length, full, int(causal))


def tokens(first, count, length):
    return np.arange(first, min(first + count, length))


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(("rows", "keys", "origin"), [(2, 4, 0), (4, 2, 0), (3, 3, 4)])
@pytest.mark.parametrize("held", ["queries", "keys"])
def test_a_walk_meets_each_pair_once_and_no_hidden_tile(plain, causal, rows, keys, origin, held):
    for options in rules(causal):
        rule, length = rule_for(plain, *options), options[0]
        exact, tiles = hstu.mask(*options).numpy(), []
        for first in range(origin, length, rows) if held == "queries" else ():
            query = np.arange(first, first + rows)
            walk = plain.walk_over_keys(rule, query, query < length, keys)
            tiles += [(first, plain.token_at(walk, step, keys)) for step in range(walk.steps)]
        for first in range(0, length, keys) if held == "keys" else ():
            last = min(first + keys, length) - 1
            walk = plain.walk_over_queries(rule, first, last, origin, rows)
            tiles += [(plain.token_at(walk, step, rows), first) for step in range(walk.steps)]

        met = np.zeros_like(exact, int)
        for first_query, first_key in tiles:
            query, key = tokens(first_query, rows, length)[:, None], tokens(first_key, keys, length)
            low, high = plain.keys_seen_by_all(rule, first_query, first_query + rows - 1)
            clear = low <= key[0] and key[-1] < high
            met[query, key] += (
                True if clear else plain.visible(rule, query, first_key, key - first_key)
            )
            assert exact[query, key].any(), options
        assert (met == exact)[origin:].all(), options


@pytest.mark.parametrize("causal", [True, False])
def test_a_key_knows_its_queries_and_whole_tiles_cover_them(plain, causal):
    for options in rules(causal):
        rule, length, exact = rule_for(plain, *options), options[0], hstu.mask(*options).numpy()
        token = np.arange(length)
        runs = zip(*plain.queries_that_see(rule, token, token), strict=True)
        seen = [(start <= token[:, None]) & (token[:, None] < stop) for start, stop in runs]
        assert (np.any(seen, 0) == exact).all(), options
        for first in range(0, length, 4):
            walk = plain.walk_over_query_tiles(rule, first, min(first + 4, length) - 1, 2)
            met = [int(plain.token_at(walk, step, 2)) for step in range(walk.steps)]
            needed = {x // 2 * 2 for x in token[exact[:, first : first + 4].any(1)]}
            assert met == sorted(set(met)) and needed <= set(met) <= set(token[::2]), options


def test_tiles_below_the_diagonal_need_no_mask(plain):
    rule = rule_for(plain, 100, 0, 0, 0, 0, True)
    assert plain.keys_seen_by_all(rule, 64, 79) == (0, 65)
