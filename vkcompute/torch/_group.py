"""torch.distributed's default process group, and its collectives on device tensors."""

import atexit
import os
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from .._base.dtypes import HostArray
from .._base.errors import Error
from .._base.tensor import Tensor
from ._buckets import buckets

_Value = TypeVar("_Value")


def join() -> tuple[int, int]:
    """This rank, and the number of ranks. Under torchrun it makes the group if there is none."""
    if not (dist.is_available() and dist.is_initialized()):
        if not {"RANK", "WORLD_SIZE"} <= os.environ.keys():
            return 0, 1
        try:
            dist.init_process_group("gloo")
        except (RuntimeError, ValueError) as error:
            raise Error(f"rank {os.environ['RANK']} cannot reach the others: {error}") from error
        atexit.register(_leave)
    if "cpu:" not in (backends := dist.get_backend_config()):
        raise Error(
            f"the process group has only {backends}, and gradients travel as tensors on the CPU; "
            'make it with the backend "gloo", or "cpu:gloo,cuda:nccl"'
        )
    return dist.get_rank(), dist.get_world_size()


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _in_contact(collective: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    try:
        return collective(*arguments, **options)
    except RuntimeError as error:  # gloo raises nothing more specific.
        raise Error(
            f"rank {dist.get_rank()} has lost contact with another rank, which has failed or does "
            f"not make the same calls: {error}"
        ) from error


def gather(value: _Value) -> list[_Value]:
    """Each rank's, in order."""
    values = [value] * dist.get_world_size()
    _in_contact(dist.all_gather_object, values, value)
    return values


def broadcast(tensors: Iterable[Tensor]) -> None:
    """In place, from rank 0."""
    is_source = dist.get_rank() == 0
    for bucket in buckets(tensors):
        values = bucket.read() if is_source else np.empty(bucket.size, bucket.dtype)
        _in_contact(dist.broadcast, torch.from_numpy(values.view(np.uint8)), 0)
        if not is_source:
            bucket.write(values)


def average(tensors: Iterable[Tensor]) -> None:
    """In place. While one bucket is on the network, the next comes from the device."""
    under_way: list[tuple[Any, Callable[[HostArray], None], HostArray]] = []

    def finish_oldest() -> None:
        work, write, values = under_way.pop(0)
        _in_contact(work.wait)
        write(values)

    for bucket in buckets(tensors):
        values = bucket.read()
        shared = torch.from_numpy(values).div_(dist.get_world_size())  # The sum might overflow.
        work = _in_contact(dist.all_reduce, shared, async_op=True)
        under_way.append((work, bucket.write, values))
        if len(under_way) > 1:
            finish_oldest()
    if under_way:
        finish_oldest()
