"""The processes of one fine-tuning run. It imports torch only if torchrun has started several."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from ... import Error, Parameter, nn
from .._errors import InputError, Stopped
from .._reporting import log

_Value = TypeVar("_Value")


class Ranks:
    """All of them must make the same calls, in the same order."""

    def __init__(self) -> None:
        self.rank, self.count = 0, 1
        if "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
            from ...torch import DataParallel

            group = DataParallel(nn.Module())  # They have things to agree on before any weights.
            self.rank, self.count = group.rank, group.world_size

    @contextmanager
    def together(self) -> Iterator[None]:
        """Only the first rank reports, and all leave at once."""
        was_disabled, log.disabled = log.disabled, log.disabled or self.rank > 0
        try:
            yield
        except Stopped:
            self.gather(None)  # If one left early with a status, torchrun would end the others.
            raise
        else:
            self.gather(None)
        finally:
            log.disabled = was_disabled

    def share_of(self, items: Sequence[_Value]) -> Sequence[_Value]:
        return items[self.rank :: self.count]

    def gather(self, value: _Value) -> list[_Value]:
        """Each rank's, in order."""
        values = [value] * self.count
        self._call("all_gather_object", values, value)
        return values

    def from_first(self, make: Callable[[], _Value]) -> _Value:
        """Only rank 0 calls the function, and all get its result."""
        box: list[Any] = [None if self.rank else make()]
        self._call("broadcast_object_list", box)
        value: _Value = box[0]
        return value

    def require_same(self, values: Mapping[str, object]) -> None:
        first, *others = self.gather(values)
        for rank, other in enumerate(others, 1):
            for name in (name for name in first if first[name] != other.get(name)):
                raise InputError(
                    f"rank {rank} has {name} {other.get(name)} where rank 0 has {first[name]}; "
                    "give every machine the same command and the same files"
                )

    def data_parallel(self, parameters: Mapping[str, Parameter]) -> Callable[[], None]:
        """Gives all ranks the values of rank 0. Calling the result averages their gradients."""
        if self.count == 1:
            return lambda: None
        from ...torch import DataParallel

        module: Any = nn.Module()
        module.trained = dict(parameters)  # Frozen weights come from each rank's own files.
        return DataParallel(module).average_gradients

    def _call(self, collective: str, *arguments: Any) -> None:
        if self.count == 1:
            return
        import torch.distributed

        try:
            getattr(torch.distributed, collective)(*arguments)
        except RuntimeError as error:  # gloo raises nothing more specific.
            raise Error(
                f"rank {self.rank} has lost contact with another rank, which has probably failed: "
                f"{error}"
            ) from error
