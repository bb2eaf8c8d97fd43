"""Runs a function on real processes, and gathers what each returns."""

import datetime
import faulthandler
import os

import torch
import torch.distributed as dist

from tests import interpreter

# Imported once, in the process that the ranks are forked from.
SLOW_IMPORTS = ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor"]


def _worker(rank, ranks, function, folder, backend):
    faulthandler.enable()
    torch.set_num_threads(1)
    if not torch.cuda.is_available():
        interpreter.enable()
    os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(ranks))  # one card, if any
    options = {"rank": rank, "world_size": ranks, "timeout": datetime.timedelta(seconds=180)}
    dist.init_process_group(backend, f"file://{folder}/store", **options)
    torch.save(function(folder), folder / f"{rank}.pt")
    dist.destroy_process_group()


def on_ranks(ranks, function, folder, backend="gloo"):
    torch.multiprocessing.set_forkserver_preload(SLOW_IMPORTS)
    method = "spawn" if torch.cuda.is_available() else "forkserver"  # CUDA does not survive a fork.
    args = (ranks, function, folder, backend)
    torch.multiprocessing.start_processes(_worker, args, ranks, start_method=method)
    return [torch.load(folder / f"{rank}.pt") for rank in range(ranks)]


def whole(tensors):
    return {n: x.full_tensor() if hasattr(x, "full_tensor") else x for n, x in tensors.items()}


def error_of(use):
    """Its type and message, or None."""
    try:
        use()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
