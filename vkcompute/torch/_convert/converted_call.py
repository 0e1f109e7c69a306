"""A call of a converted model: our arrays go in and come out, and so do their gradients."""

import dataclasses
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from ..._array.array import Array, Operators, Parameter, tensor_of
from ..._array.autograd import preserve_saved, record_call, save, wants_gradient
from ..._array.modes import mode, no_grad, tracks_gradients
from ..._array.operands import as_array, converted, is_integer, is_mask
from ..._base.dtypes import refuse_rounding
from ..._base.errors import Error
from ..._base.interrupts import held
from ..._base.nests import Outputs, map_nest
from ..._engine.backend import Backend
from .._tensors import as_numpy, map_tensors, plainly
from . import tensor
from .call import Call, local
from .formulas import CASTING, RESHAPING
from .tensor import DeviceTensor, Memory, array_of, is_constant, mutable_storages, over

_NARROW_INTEGERS = ("uint8", "int8", "int16")
_MISSING = object()
_lock = threading.RLock()  # A call borrows the user's module.


def _is_cache(value: object) -> bool:
    """transformers returns one unasked, and it serves only generation."""
    return type(value).__name__.endswith("Cache")


def _as_nest(value: Any) -> Any:
    if isinstance(value, list | tuple):
        remake: Any = getattr(value, "_make", list if isinstance(value, list) else tuple)
        return remake([*map(_as_nest, value)])
    if isinstance(value, Mapping) or dataclasses.is_dataclass(value):
        items = (value if isinstance(value, Mapping) else vars(value)).items()
        kind = dict if type(value) is dict else Outputs
        return kind({key: _as_nest(x) for key, x in items if not _is_cache(x)})
    if value is None or isinstance(value, torch.Tensor | int | float | str) or _is_cache(value):
        return None if _is_cache(value) else value
    raise Error(
        f"a converted model cannot return a {type(value).__name__}, only tensors and numbers, or "
        "tuples, lists, dicts and dataclasses of them"
    )


@plainly
def array_for_caller(x: Any) -> Any:
    """The tensor's array, copied if a write by the caller would change another tensor."""
    if x.memory.is_sparse and tensor.has_rows(x):
        return x.memory.array
    storage = tensor_of(array := array_of(x)).storage
    is_shared = storage in mutable_storages or storage in tensor.cloned_storages
    if is_shared or array.nbytes > storage.nbytes:
        array = converted(array)
    mutable_storages.add(tensor_of(array).storage)
    return array


@plainly
def _pack(x: Any) -> Any:
    """Saves through our autograd, which notices a change and lets `nn.checkpoint` drop it."""
    if not isinstance(x, DeviceTensor):
        return x
    if is_constant(x):
        return tensor.constant(x.memory.backend, tensor.host_view(x))
    return over(Memory(x.memory.backend, x.numel(), save(array_of(x))), x.dtype, x.shape)


@torch.enable_grad()  # `nn.checkpoint` may run the model again here.
def _unpack(x: Any) -> Any:
    if isinstance(x, DeviceTensor) and not is_constant(x):
        x.memory.whole()
    return x


def _swap(ours: dict[str, Any], theirs: dict[str, Any]) -> None:
    """Exchanges those values that we have a name for."""
    for name, value in ours.items():
        ours[name] = theirs.pop(name, _MISSING)
        if value is not _MISSING:
            theirs[name] = value


class _Entry(torch.autograd.Function):
    """Makes the tensors whose gradients go back to our autograd."""

    @staticmethod
    def forward(ctx: Any, _: torch.Tensor, tensors: Any) -> Any:
        ctx.call = weakref.ref(local.call)
        ctx.set_materialize_grads(False)
        return tuple(tensors)

    @staticmethod
    def backward(ctx: Any, *terms: Any) -> Any:
        if local.call is None or local.call is not ctx.call() or not local.call.gradients:
            raise Error(
                "a converted model's gradients pass only through its results, and not through a "
                "tensor that it has kept, or a backward() of its own; return that tensor"
            )
        totals = local.call.gradients  # A reentrant checkpoint comes here more than once.
        for i, term in enumerate(terms):
            if term is not None:
                totals[i] = local.call.take(term) if totals[i] is None else totals[i] + term
        return None, None


class ConvertedCall(Call):
    """`modules` has the attributes that each torch module is to have during the call."""

    draws_on_host = False

    def __init__(self, backend: Backend, module: torch.nn.Module) -> None:
        super().__init__(backend, module)
        self.modules: dict[torch.nn.Module, dict[str, Any]] = {}
        self.originals: dict[int, Any] = {}  # for weights that a list or closure has
        self.gradients: list[Any] = []  # during its backward pass
        self._keys: dict[int, Any] = {}
        self._lent: dict[int, tuple[Any, Array, DeviceTensor]] = {}

    def lend(self, x: Any, is_state: bool = True) -> Any:
        """The DeviceTensor that stands for a weight or an input. Other values pass through."""
        if not isinstance(x, Operators | np.ndarray | np.generic | torch.Tensor):
            return x
        if id(x) not in self._lent:
            if getattr(x, "grad_fn", None) is not None:
                raise TypeError("no gradient can flow back into torch; detach() this input")
            values: Any = as_numpy(x) if isinstance(x, torch.Tensor) else x
            original, arguments = values, mode.capture and mode.capture.arguments
            if not isinstance(values, Operators):
                refuse_rounding(np.asarray(values))
            elif arguments and type(values) is Array:
                original = arguments.exact_original(values)
            array = as_array(self.backend, values)
            # Whatever the weights' type, the model sees float32. Narrow integers wrap around.
            name = "bool" if is_mask(array) else "int64" if is_integer(array) else "float32"
            name = values.dtype.name if values.dtype.name in _NARROW_INTEGERS else name
            memory = Memory(self.backend, array.size, array.detach())
            memory.is_mutable = tensor_of(array).layout.contiguous
            memory.is_converted_state = is_state
            is_ours = isinstance(original, Operators)
            if not (memory.is_mutable if is_ours else original.flags.c_contiguous):
                memory.copied_by = RESHAPING
            if original.dtype.name != name:  # `weight.to(x.dtype)` mostly does nothing in torch.
                memory.copied_by += ("float",) if is_state else CASTING
            stand_in = over(memory, getattr(torch, name), array.shape)
            stand_in._is_param = isinstance(x, Parameter)  # for torch's isinstance
            mutable_storages.add(tensor_of(array).storage)
            self._lent[id(x)] = values, array, stand_in
        return self._lent[id(x)][2]

    def take(self, x: torch.Tensor, place: Any = None) -> torch.Tensor:
        return super().take(self.originals.get(id(x), x), place)

    def random_key(self, draw: Callable[[], Any]) -> Any:
        """A key from our generator, so replays draw anew. A checkpoint finds it by torch's."""
        if (name := super().random_key(draw)) not in self._keys:
            self._keys[name] = draw()
        return self._keys[name]

    def run(self, function: Callable[[], Any]) -> Any:
        narrow: Any = mode.autocast and getattr(torch, mode.autocast.dtype.name)
        with _lock, held, ExitStack() as stack:
            for module, attributes in self.modules.items():
                _swap(attributes, vars(module))
                stack.callback(_swap, attributes, vars(module))
            stack.enter_context(torch.autocast("cpu", narrow, bool(narrow), cache_enabled=False))
            stack.enter_context(saved_tensors_hooks(_pack, _unpack))
            if mode.capture is not None:  # Then transformers does not read its masks.
                stack.enter_context(torch.compiler._compile_session_context())
            return super().run(function)

    def forward(self, args: Any, kwargs: dict[str, Any]) -> Any:
        args, kwargs = map_nest(partial(self.lend, is_state=False), (args, kwargs))
        lent, self._lent = [*self._lent.values()], {}
        tracks = tracks_gradients() and torch.is_grad_enabled()
        wanted = [x for x in lent if tracks and wants_gradient(x[1])]

        def call() -> Any:
            if wanted:
                anchor = plainly(torch.zeros)((), requires_grad=True)
                _Entry.apply(anchor, [stand_in for *_, stand_in in wanted])
            results = _as_nest(self.module(*args, **kwargs))
            return map_nest(partial(map_tensors, self.take), results)

        with held, torch.set_grad_enabled(tracks):
            results = self.run(call)
            with torch._C.DisableTorchFunction():
                sparse = [stand_in.memory.is_sparse for *_, stand_in in wanted]
                inputs, backward = [x[1] for x in wanted], partial(self._backward, len(wanted))
                record = record_call(inputs, sparse, backward) if wanted else None
                output = partial(self._output, record)
                results = map_nest(output, results)
                for values, array, stand_in in lent:
                    if stand_in.memory.writes:
                        _hand_back(values, array, stand_in, output)
        return results

    def train(self, mode: bool) -> None:
        """The torch module's own method, which may freeze weights."""
        weights = [(x, z) for x, _, z in self._lent.values() if isinstance(x, Parameter)]
        for x, stand_in in weights:
            plainly(stand_in.requires_grad_)(x.requires_grad)
        self.run(partial(self.module.train, mode))
        for x, stand_in in weights:
            x.requires_grad = stand_in.requires_grad

    def _output(self, record: Any, x: Any) -> Any:
        if not (isinstance(x, DeviceTensor) and x.requires_grad and record):
            return map_tensors(array_for_caller, x)
        return record(array_for_caller(x), (get_gradient_edge(x.view_as(x)), x.dtype))

    def _backward(self, count: int, reached: dict[Any, Array]) -> list[Any]:
        self.gradients = totals = [None] * count
        terms = [tensor.from_array(gradient, dtype) for (_, dtype), gradient in reached.items()]
        self.run(partial(torch.autograd.backward, [root for root, _ in reached], terms))
        self.gradients = []
        return [x if x is None else array_for_caller(x) for x in totals]


def overwrite(array: Array, values: Array) -> None:
    with no_grad():
        preserve_saved(tensor_of(array).storage)
        array[...] = values


def _hand_back(values: Any, array: Array, stand_in: DeviceTensor, output: Any) -> None:
    """Copies the model's writes back to a weight, buffer or input. An input gets their history."""
    is_input = not stand_in.memory.is_converted_state
    if is_input and stand_in.requires_grad and isinstance(values, Array):
        array[...] = output(stand_in)
    elif tensor_of(new := array_of(stand_in)).storage is not tensor_of(array).storage:
        overwrite(array, new)
    if isinstance(values, np.ndarray) and values.flags.writeable:
        values[...] = array.numpy()
