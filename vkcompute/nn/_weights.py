"""A model's weights, to and from dicts and safetensors files."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from .. import _safetensors
from .._array import Array
from .._checks import saved_array
from .._dtypes import HostArray
from .._errors import CheckpointError
from .._files import replacing
from .._interrupts import held_firmly
from .._parameter import Parameter
from .._tape import refuse_reading


def _as_numpy(name: str, value: Any) -> HostArray:
    try:
        return saved_array(name, value)
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"{name} is not an array of numbers: {error}") from error


def restore(parameters: Mapping[str, Parameter], state: Mapping[str, Any], strict: bool) -> None:
    refuse_reading("a state dict")
    if not isinstance(state, Mapping):
        raise TypeError(f"a state dict maps names to arrays; got {type(state).__name__}")
    # A shared parameter is needed under only one of its names.
    given = {id(p) for name, p in parameters.items() if name in state}
    missing = [name for name, p in parameters.items() if id(p) not in given]
    unknown = [name for name in state if name not in parameters]
    if strict and (missing or unknown):
        raise CheckpointError(f"the weights do not fit: missing {missing}, unknown {unknown}")
    values = {name: _as_numpy(name, state[name]) for name in parameters if name in state}
    for name, array in values.items():
        if array.shape != (shape := parameters[name].shape):
            raise CheckpointError(f"{name} has shape {array.shape}, and the model's has {shape}")
    with held_firmly:
        for name, array in values.items():
            if isinstance(data := parameters[name].data, Array):
                data.write(array)
            else:
                np.copyto(data, array, "unsafe")


def save(state: dict[str, HostArray], path: str | os.PathLike[str]) -> None:
    tensors = {name: np.asarray(values, order="C") for name, values in state.items()}
    with replacing(path) as draft:
        # Hugging Face's loaders want to be told that the layout is torch's.
        _safetensors.write(draft, tensors, {"format": "pt"})


def read(path: str | os.PathLike[str]) -> dict[str, HostArray]:
    with suppress(ImportError):
        import ml_dtypes  # noqa: F401  It teaches NumPy bfloat16.

    with _safetensors.opened(path) as file:
        try:
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except TypeError as error:  # NumPy lacks the type.
            raise CheckpointError(f"cannot load {os.fspath(path)}: {error}") from error
