"""Finds the flash-attn that is installed and suits a GPU.

Only flash-attn's private functions take a merged out and lse in the backward, so a release that
we do not know is refused.
"""

import functools
import importlib
import importlib.metadata
import inspect
import re

import torch

from moda_backends import vendor
from moda_backends.gpu import describe

INSTALL_4 = "pip install 'flash-attn-4>=4.0.0b10,<4.1'"
INSTALL_2 = "pip install --no-build-isolation 'flash-attn>=2.7,<2.9'"
_KEYWORDS_4 = {"softmax_scale", "causal", "window_size_left", "window_size_right", "cu_seqlens_q"}


def _known_4(version: str) -> bool:
    match = re.match(r"4\.0\.\d+(?:([ab])(\d+))?", version)
    return match is not None and (match[1] is None or (match[1], int(match[2])) >= ("b", 10))


def _check_4() -> str | None:
    version = importlib.metadata.version("flash-attn-4")
    if not _known_4(version):
        return f"{version} is a version we do not know"
    interface = importlib.import_module("flash_attn.cute.interface")
    for name, keyword in (("_flash_attn_fwd", "return_lse"), ("_flash_attn_bwd", "dlse")):
        if {*_KEYWORDS_4, keyword} - set(inspect.signature(getattr(interface, name)).parameters):
            return f"{version} has a {name} that we do not know"
    return None


def _check_2() -> str | None:
    # Version 4 is also imported as `flash_attn`, so ask for the distribution.
    version = importlib.metadata.version("flash-attn")
    if not re.match(r"2\.[78]\.", version):
        return f"{version} is a version we do not know"
    importlib.import_module("flash_attn.flash_attn_interface")
    return None


@functools.cache
def find(device: torch.device) -> int | str:
    """Returns the major version to use on this device, or why there is none."""
    if reason := vendor.unsuitable(device):
        return reason
    capability = describe(device).capability
    candidates = [(4, _check_4, INSTALL_4)] if capability // 10 in (9, 10) else []
    problems = []
    for major, check, install in [*candidates, (2, _check_2, INSTALL_2)]:
        try:
            problem = check()
        except importlib.metadata.PackageNotFoundError:
            problem = "is not installed"
        except Exception as error:  # A broken install can raise anything.
            problem = f"cannot be imported ({type(error).__name__}: {error})"
        if problem is None:
            return major
        problems.append(f"flash-attn {major} {problem}: {install}")
    return "; ".join(problems)
