"""A model's weights, to and from dicts and safetensors files."""

import logging
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._array.array import Array, refuse_repeats, storable, tensor_of
from .._array.modes import refuse_reading
from .._base import safetensors
from .._base.checks import saved_array
from .._base.dtypes import HostArray, named_type
from .._base.errors import CheckpointError
from .._base.files import replacing
from .._base.interrupts import held_firmly

_log = logging.getLogger("vkcompute")


def _fitting(name: str, value: Any, target: Any) -> HostArray:
    try:
        array = storable(saved_array(name, value), target.dtype)
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"{name} is not an array of numbers that fit: {error}") from error
    if array.shape != target.shape:
        raise CheckpointError(f"{name} has shape {array.shape}, and the model's has {target.shape}")
    if isinstance(target, Array):
        refuse_repeats(tensor_of(target))
    return array


def restore(
    arrays: Mapping[str, Any], state: Mapping[str, Any], strict: bool
) -> tuple[list[str], list[str]]:
    """Returns the names that the state lacks, and those that the arrays lack."""
    refuse_reading("a state dict")
    if not isinstance(state, Mapping):
        raise TypeError(f"a state dict maps names to arrays; got {type(state).__name__}")
    # A shared array is needed under only one of its names. As in torch, the last one counts.
    given = {id(array): name for name, array in arrays.items() if name in state}
    missing = [name for name, array in arrays.items() if id(array) not in given]
    unknown = [name for name in state if name not in arrays]
    if strict and (missing or unknown):
        raise CheckpointError(f"the weights do not fit: missing {missing}, unknown {unknown}")
    values = {name: _fitting(name, state[name], x) for name, x in arrays.items() if name in state}
    if missing and unknown and not values:
        _log.warning(
            "Nothing was loaded, since no name matches: the state dict has %r and the module %r.",
            *(unknown[0], missing[0]),
        )
    for name, array in values.items():
        last = given[id(arrays[name])]
        if last != name and not np.array_equal(array, values[last], equal_nan=True):
            _log.warning(
                "%s and %s are tied, but were given different values; %s's count.", name, last, last
            )
    with held_firmly:
        for name in given.values():
            if isinstance(target := arrays[name], Array):
                target.write(values[name])
            else:
                np.copyto(target, values[name], "unsafe")
    return missing, unknown


def save(state: dict[str, HostArray], path: str | os.PathLike[str]) -> None:
    tensors = {name: np.asarray(values, order="C") for name, values in state.items()}
    with replacing(path) as draft:
        # Hugging Face's loaders want to be told that the layout is torch's.
        safetensors.write(draft, tensors, {"format": "pt"})


def read(path: str | os.PathLike[str]) -> dict[str, HostArray]:
    named_type("bfloat16")  # This teaches it to NumPy.

    with safetensors.opened(path) as file:
        try:
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except TypeError as error:  # NumPy lacks the type.
            raise CheckpointError(f"cannot load {os.fspath(path)}: {error}") from error
