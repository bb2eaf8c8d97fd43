"""The depth part for a few of Hopper's SMs, where each must move as many bytes as it can.

It computes what `depth` does for a queue, in under a third of the instructions. It is in Gluon,
Triton's dialect with explicit layouts. A program is one warp, which a `ring` feeds.

Tensor cores take tiles of 16 by 8, so the slots go along the 16 and a job's queries, up to 8,
along the 8: every tile here is the transpose of its namesake in `depth`. Each query is multiplied
by all the pack's heads, and then keeps its own head's products.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from moda_backends.moda.kernels import eight_bit, overlap, ring
from moda_backends.moda.kernels.depth import Grads, Inputs, Results
from moda_backends.moda.kernels.ring import Config, Jobs, Place
from moda_backends.moda.tiles import HOPPER_QUERIES
from moda_backends.triton_common import bulk, softmax
from moda_backends.triton_common.bulk import Described, Shared
from moda_backends.triton_common.softmax import LN_2, LOG2_E
from moda_backends.triton_common.views import (
    SlotView,
    View,
    cells_of,
    lse_index,
    offset,
    row_pointers,
)

QUERIES = gl.constexpr(HOPPER_QUERIES)
_Loaded = tuple[gl.tensor, ...]
_SIZES = ["sequences", "tokens", "slots", "count", "sms"]

# Layouts say which thread holds which element. First a product's, and its two operands'.
_PRODUCT = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [1, 1], [16, 8]))
_LEFT, _RIGHT = (gl.constexpr(gl.DotOperandLayout(x, _PRODUCT.value, 2)) for x in (0, 1))
# The same threads for [PACK, SLOTS, QUERIES], so that choosing a head moves nothing.
_BY_HEAD = gl.constexpr(gl.BlockedLayout([1, 1, 2], [1, 8, 4], [1, 1, 1], [2, 1, 0]))
_RIGHT_BY_HEAD = gl.constexpr(gl.BlockedLayout([1, 2, 1], [1, 4, 8], [1, 1, 1], [1, 2, 0]))
_LOGITS = gl.constexpr(gl.SliceLayout(0, _BY_HEAD.value))  # [SLOTS, QUERIES]
_EACH_QUERY, _EACH_SLOT = (gl.constexpr(gl.SliceLayout(x, _LOGITS.value)) for x in (0, 1))
_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [1, 1], [1, 0]))  # 16 bytes a thread


@gluon.jit
def _jobs(
    queue: gl.tensor, count: gl.tensor, cu_seqlens: gl.tensor, sequences: gl.tensor,
    tokens: gl.tensor, slots: gl.tensor, c: Config,
) -> Jobs:  # fmt: skip
    used = tokens if cu_seqlens is None else gl.load(cu_seqlens + sequences)
    return Jobs(queue, count, tokens, used, slots, gl.maximum(gl.cdiv(slots, c.SLOTS), c.STAGES))


@gluon.jit
def _heads(job: Place, c: Config, LAYOUT: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Each query's head, and whether the job has that query."""
    query = gl.arange(0, QUERIES, LAYOUT)
    return job.kv_head * c.GROUP + query, (query < c.PACK * c.GROUP) & job.exists


@gluon.jit
def _index(job: Place, jobs: Jobs, c: Config) -> tuple[gl.tensor, gl.tensor]:
    """Into [B, H, T]."""
    head, owned = _heads(job, c, _EACH_QUERY)
    return lse_index(job.batch, job.token, head, jobs.tokens, c.KV_HEADS * c.GROUP), owned


@gluon.jit
def _cells(view: View, job: Place, c: Config) -> tuple[gl.tensor, gl.tensor]:
    head, owned = _heads(job, c, gl.SliceLayout(1, _ROWS))
    column = gl.arange(0, c.WIDTH, gl.SliceLayout(0, _ROWS))[None, :]
    rows = row_pointers(view, job.batch, job.token, head)
    return cells_of(view, rows, column, c.DIM), owned[:, None] & (column < c.DIM)


@gluon.jit
def _load_rows(view: View, job: Place, c: Config) -> gl.tensor:
    cells, mask = _cells(view, job, c)
    return gl.load(cells, mask & (job.slots > 0), 0.0)


@gluon.jit
def _store_columns(view: View, job: Place, tile: gl.tensor, c: Config) -> None:
    cells, mask = _cells(view, job, c)
    rows = gl.permute(tile.to(view.base.dtype.element_ty), [1, 0])
    gl.store(cells, gl.convert_layout(rows, _ROWS), mask)


@gluon.jit
def _as_columns(rows: gl.tensor, c: Config) -> gl.tensor:
    if c.EIGHT_BIT:
        rows = (rows.to(gl.float32) * eight_bit.gain(rows.dtype)).to(rows.dtype)
    return gl.convert_layout(gl.permute(rows, [1, 0]), _RIGHT)


@gluon.jit
def _operand(tile: Shared, dtype: gl.constexpr, HALF: gl.constexpr, c: Config) -> gl.tensor:
    """From shared memory: the keys if HALF is 0, or the values."""
    if c.EIGHT_BIT:
        return eight_bit.integers(tile.load(_LEFT), dtype, True)[HALF]
    else:
        return tile.load(_LEFT)


@gluon.jit
def _load_scales(inputs: Inputs, place: Place, c: Config) -> gl.tensor:
    """For each logit. Ask a step early, but after `ring.fetch`, which waits for earlier loads."""
    if c.EIGHT_BIT:
        head, owned = _heads(place, c, _EACH_QUERY)
        slot = place.start + gl.arange(0, c.SLOTS, _EACH_SLOT)[:, None]
        cells = row_pointers(inputs.depth_v, place.batch, place.token, head // c.GROUP)[None, :]
        live = owned[None, :] & (slot < place.slots)
        return gl.load(cells + offset(slot, inputs.depth_v.slot), live, 0)
    else:  # a pair of ones
        return gl.full([c.SLOTS, QUERIES], 0x3F803F80, gl.int32, _LOGITS)


@gluon.jit
def _load_bias(inputs: Inputs, job: Place, c: Config) -> gl.tensor:
    head, owned = _heads(job, c, _EACH_QUERY)
    if inputs.bias is None:
        return gl.full([QUERIES], -0.0, gl.float32, _EACH_QUERY)  # which adds no instruction
    else:
        return gl.load(inputs.bias + head, owned, 0.0).to(gl.float32) * LOG2_E


@gluon.jit
def _is_own(c: Config, LAYOUT: gl.constexpr) -> gl.tensor:
    both: gl.constexpr = gl.SliceLayout(1, LAYOUT)
    member = gl.arange(0, c.PACK, gl.SliceLayout(1, both))[:, None]
    query = gl.arange(0, QUERIES, gl.SliceLayout(0, both))[None, :]
    return (query // c.GROUP == member)[:, None, :]


@gluon.jit
def _products(slots: gl.tensor, columns: gl.tensor, scale: gl.tensor, c: Config) -> gl.tensor:
    """Of each query with its own head's slots."""
    every = mma_v2(slots, columns, gl.zeros([c.PACK * c.SLOTS, QUERIES], gl.float32, _PRODUCT))
    every = gl.convert_layout(gl.reshape(every, [c.PACK, c.SLOTS, QUERIES]), _BY_HEAD, True)
    own = gl.sum(gl.where(_is_own(c, _BY_HEAD), every, 0.0), 0)
    return own * (scale * eight_bit.unit(columns.dtype, c.EIGHT_BIT))


@gluon.jit
def _spread(weights: gl.tensor, c: Config, LAYOUT: gl.constexpr) -> gl.tensor:
    """Over all the pack's slots, with zeros for other heads'."""
    weights = gl.convert_layout(weights, gl.SliceLayout(0, LAYOUT))[None, :, :]
    every = gl.where(_is_own(c, LAYOUT), weights, gl.zeros_like(weights))
    return gl.reshape(every, [c.PACK * c.SLOTS, QUERIES])


@gluon.jit
def _add_slots(acc: gl.tensor, turned: gl.tensor, weights: gl.tensor, c: Config) -> gl.tensor:
    weights = (weights * eight_bit.gain(turned.dtype, c.EIGHT_BIT)).to(turned.dtype)
    return mma_v2(turned, gl.convert_layout(_spread(weights, c, _RIGHT_BY_HEAD), _RIGHT, True), acc)


@gluon.jit
def _logits(
    products: gl.tensor, cap: gl.tensor, bias: gl.tensor, live: gl.tensor, c: Config
) -> tuple[gl.tensor, gl.tensor]:
    """In base 2, and the cap's slope at each. The tile's first `live` slots exist."""
    if cap is None:
        slopes = gl.full([c.SLOTS, QUERIES], 1.0, gl.float32, _LOGITS)
    else:
        products, slopes = softmax.capped(products, cap)
    is_live = gl.arange(0, c.SLOTS, _EACH_SLOT)[:, None] < live
    return gl.where(is_live, products + bias[None, :], float("-inf")), slopes


@gluon.jit
def _over_channels(each_query: gl.tensor) -> gl.tensor:
    return gl.convert_layout(each_query, gl.SliceLayout(0, _PRODUCT), True)[None, :]


@gluon.jit(do_not_specialize=_SIZES)
def forward(
    keys: Described, vals: Described, to: Results, inputs: Inputs, c: Config, scale: gl.tensor,
    sequences: gl.tensor, tokens: gl.tensor, slots: gl.tensor, queue: gl.tensor, count: gl.tensor,
    sms: gl.tensor,
) -> None:  # fmt: skip
    # Unless it is rebuilt, Triton 3.6 loses the constants inside a nested tuple in a branch.
    to, inputs = Results(*to), Inputs(*inputs)
    if not overlap.may_work(queue, sms, True):
        return
    dtype: gl.constexpr = inputs.q.base.dtype.element_ty
    jobs = _jobs(queue, count, inputs.cu_seqlens, sequences, tokens, slots, c)
    feed, job = ring.begin(keys, vals, jobs, c)
    turn = 0
    rows, scales = _load_rows(inputs.q, job, c), _load_scales(inputs, job, c)
    while job.exists:
        queries, bias = _as_columns(rows, c), _load_bias(inputs, job, c)
        upcoming = ring.claim(jobs, c)
        rows = _load_rows(inputs.q, upcoming, c)
        peak = gl.full([QUERIES], softmax.LOWEST_MAX, gl.float32, _EACH_QUERY)
        totals = gl.zeros([c.SLOTS, QUERIES], gl.float32, _LOGITS)
        acc = gl.zeros([c.WIDTH, QUERIES], gl.float32, _PRODUCT)
        for step in range(jobs.steps):
            k_scale, v_scale = eight_bit.scales(scales)
            key_tile, value_tile = ring.arrived(feed, turn, c)
            products = _products(
                _operand(key_tile, dtype, 0, c), queries, k_scale * (scale * LOG2_E), c
            )
            turned = _operand(value_tile.permute([1, 0]), dtype, 1, c)
            ring.fetch(feed, turn, ring.at(step + c.STAGES, job, upcoming, jobs, c), jobs, c)
            scales = _load_scales(inputs, ring.at(step + 1, job, upcoming, jobs, c), c)
            turn += 1

            logits, _ = _logits(products, inputs.cap, bias, job.slots - step * c.SLOTS, c)
            higher = gl.maximum(peak, gl.max(logits, 0))
            weights, decay = gl.exp2(logits - higher[None, :]), gl.exp2(peak - higher)
            peak, totals = higher, totals * decay[None, :] + weights
            acc = _add_slots(acc * _over_channels(decay), turned, weights * v_scale, c)

        total = gl.sum(totals, 0)
        factor = eight_bit.unit(dtype, c.EIGHT_BIT) / gl.where(total == 0.0, 1.0, total)
        _store_columns(to.out, job, acc * _over_channels(factor), c)
        index, owned = _index(job, jobs, c)
        gl.store(to.lse + index, (peak + gl.log2(total)) * LN_2, owned)
        job = upcoming


@gluon.jit
def _load_upstream(grads: Grads, q: View, job: Place, jobs: Jobs, c: Config) -> "_Loaded":
    """Only loads, so that nothing waits for them before the job's turn."""
    index, owned = _index(job, jobs, c)
    lse = gl.load(grads.lse + index, owned & (job.slots > 0), float("-inf"))
    dlse = gl.zeros_like(lse) if grads.dlse is None else gl.load(grads.dlse + index, owned, 0.0)
    out, dout = _load_rows(grads.out, job, c), _load_rows(grads.dout, job, c)
    return _load_rows(q, job, c), out, dout, lse, dlse


@gluon.jit
def _record(
    view: SlotView, first: gl.tensor, dlogits: gl.tensor, weights: gl.tensor, job: Place,
    live: gl.tensor, c: Config,
) -> None:  # fmt: skip
    """Stores a tile's coefficients, in pairs, from place `first` of the view."""
    both = gl.join(dlogits, weights).to(view.base.dtype.element_ty)
    low, high = gl.split(both.to(gl.uint16, bitcast=True).to(gl.uint32))
    pairs = gl.convert_layout(low | high << 16, _LOGITS, True)
    head, owned = _heads(job, c, _EACH_QUERY)
    slot = gl.arange(0, c.SLOTS, _EACH_SLOT)[:, None]
    corner = row_pointers(view, job.batch, job.token, 0) + offset(first, view.slot)
    cells = (corner + slot * view.slot).to(gl.pointer_type(gl.uint32)) + head[None, :]
    gl.store(cells, pairs, owned[None, :] & (slot < live))


@gluon.jit
def _over_queries(
    weights: gl.tensor, factors: gl.tensor, HALF: gl.constexpr, c: Config
) -> gl.tensor:
    """Times that HALF of the factors' rows. A product sums over 16, so zeros fill the other."""
    KEYS: gl.constexpr = c.PACK * c.SLOTS
    weights = _spread(weights.to(factors.dtype), c, _BY_HEAD)
    zeros = gl.zeros_like(weights)
    both = gl.join(zeros, weights) if HALF else gl.join(weights, zeros)
    both = gl.reshape(gl.permute(both, [0, 2, 1]), [KEYS, 2 * QUERIES])
    acc = gl.zeros([KEYS, c.WIDTH], gl.float32, _PRODUCT)
    return mma_v2(gl.convert_layout(both, _LEFT, True), factors, acc).to(factors.dtype)


@gluon.jit(do_not_specialize=[*_SIZES, "entry", "width"])
def backward(
    keys: Described, vals: Described, dkeys: Described, dvalues: Described, grads: Grads,
    entry: gl.tensor, width: gl.tensor, inputs: Inputs, c: Config, scale: gl.tensor,
    sequences: gl.tensor, tokens: gl.tensor, slots: gl.tensor, queue: gl.tensor, count: gl.tensor,
    sms: gl.tensor,
) -> None:  # fmt: skip
    grads, inputs = Grads(*grads), Inputs(*inputs)
    if not overlap.may_work(queue, sms, True):
        return
    dtype: gl.constexpr = inputs.q.base.dtype.element_ty
    jobs = _jobs(queue, count, inputs.cu_seqlens, sequences, tokens, slots, c)
    feed, job = ring.begin(keys, vals, jobs, c)
    turn = 0
    if dkeys is not None:
        outgoing = bulk.buffers(dkeys, 2)
    loaded, scales = _load_upstream(grads, inputs.q, job, jobs, c), _load_scales(inputs, job, c)
    while job.exists:
        q, out, dout, lse, dlse = loaded
        delta = gl.sum(out.to(gl.float32) * dout.to(gl.float32), 1)
        lse, delta = softmax.terms(lse, gl.convert_layout(delta, _EACH_QUERY) - dlse)
        queries, douts, bias = _as_columns(q, c), _as_columns(dout, c), _load_bias(inputs, job, c)
        if dkeys is not None:
            factors = gl.reshape(gl.permute(gl.join(q, dout), [2, 0, 1]), [2 * QUERIES, c.WIDTH])
            factors = gl.convert_layout(factors, _RIGHT)
        if grads.vectors is not None:
            copies, mask = _cells(grads.vectors, job, c)
            gl.store(copies + offset(2 * entry, grads.vectors.slot), q, mask)
            gl.store(copies + offset(2 * entry + 1, grads.vectors.slot), dout, mask)
        upcoming = ring.claim(jobs, c)
        loaded = _load_upstream(grads, inputs.q, upcoming, jobs, c)
        acc = gl.zeros([c.WIDTH, QUERIES], gl.float32, _PRODUCT)
        dbias = gl.zeros([c.SLOTS, QUERIES], gl.float32, _LOGITS)
        for step in range(jobs.steps):
            start = step * c.SLOTS
            k_scale, v_scale = eight_bit.scales(scales)
            key_tile, value_tile = ring.arrived(feed, turn, c)
            products = _products(
                _operand(key_tile, dtype, 0, c), queries, k_scale * (scale * LOG2_E), c
            )
            dweights = _products(_operand(value_tile, dtype, 1, c), douts, v_scale, c)
            turned = _operand(key_tile.permute([1, 0]), dtype, 0, c)
            ring.fetch(feed, turn, ring.at(step + c.STAGES, job, upcoming, jobs, c), jobs, c)
            scales = _load_scales(inputs, ring.at(step + 1, job, upcoming, jobs, c), c)
            turn += 1

            logits, slopes = _logits(products, inputs.cap, bias, job.slots - start, c)
            weights, dlogits = softmax.gradient(logits, lse[None, :], dweights, delta[None, :])
            dbias, dlogits = dbias + dlogits, dlogits * slopes
            acc = _add_slots(acc, turned, dlogits * k_scale, c)
            if grads.vectors is not None:
                first = entry * width + start
                _record(grads.coefficients, first, dlogits, weights, job, slots - start, c)
            if dkeys is not None:
                tma.store_wait(0)  # until the last step's copies have read their buffers
                bulk.flat(outgoing.index(0)).store(_over_queries(dlogits * scale, factors, 0, c))
                bulk.flat(outgoing.index(1)).store(_over_queries(weights, factors, 1, c))
                fence_async_shared()
                corner = [job.batch, job.token, job.kv_head, start, 0]
                bulk.copy_out(dkeys, corner, outgoing.index(0))
                bulk.copy_out(dvalues, corner, outgoing.index(1))

        _store_columns(grads.dq, job, acc * (scale * eight_bit.unit(dtype, c.EIGHT_BIT)), c)
        if inputs.bias is not None:
            index, owned = _index(job, jobs, c)
            gl.store(grads.bias_rows + index, gl.sum(dbias, 0), owned)
        job = upcoming
    if dkeys is not None:
        tma.store_wait(0)
        outgoing._keep_alive()
