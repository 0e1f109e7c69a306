"""A call of a torch model, in which its tensors are on the device, and their life after it."""

import inspect
import sys
import threading
from collections.abc import Callable
from functools import cache, partial, partialmethod
from traceback import walk_stack
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch._C import DisableTorchFunction, DisableTorchFunctionSubclass
from torch.overrides import TorchFunctionMode, redispatch_function
from torch.utils._python_dispatch import TorchDispatchMode

from ..._array.modes import in_mode, mode
from ..._base.errors import Error
from ..._base.interrupts import held
from ..._engine.backend import Backend
from .._checks import refuse_overlap
from .._tensors import is_dense, map_tensors, plainly, tensors_in
from . import tensor
from .dispatch import route
from .formulas import ABOVE_AUTOGRAD, RESHAPING
from .fused import fused
from .fusions import with_fusions
from .table import LAYERS
from .tensor import DeviceTensor, download, is_constant, is_small
from .twins import Twins, base_of, twin_of, uses_twin

# These concern a tensor's form or its place in the graph, and not its values.
_ABOUT_THE_TENSOR = """size dim numel nelement stride storage_offset element_size is_contiguous
    is_floating_point is_complex is_inference __len__ __hash__ register_hook retain_grad
    requires_grad_ __get__ __set__""".split()  # noqa: SIM905
_PROPERTIES_WITH_VALUES = ("data", "T", "mT", "H", "mH", "real", "imag")
_READING = "tolist numpy __dlpack__ __float__ __int__ __index__ __repr__ __format__ __reduce_ex__"
_WRAPPERS = ("torch.nn.functional", "torch.autograd")


class _Local(threading.local):
    call: Any = None


local = _Local()


class Call:
    """One run of a model's Python. It moves tensors to the device, and copies writes back."""

    draws_on_host = True  # whether small random tensors come from torch's generator

    def __init__(self, backend: Backend, module: Any = None) -> None:
        self.backend, self.module, self.decomposing = backend, module, list[Any]()
        self._taken: dict[object, tuple[torch.Tensor, DeviceTensor]] = {}
        self.matched = WeakValueDictionary[int, Any]()  # the results that `fusions` has marked

    def run(self, function: Callable[[], Any]) -> Any:
        """Whatever stops the function, torch's modes and ours are then as they were."""
        depth = torch._C._len_torch_function_stack()
        with held, mode.no_grad, torch._C._EnableTorchFunction():
            try:
                if _FUNCTIONS not in map(torch._C._get_function_stack_at, range(depth)):
                    torch._C._push_on_torch_function_stack(_FUNCTIONS)
                result = self.with_factories(in_mode, function, autocast=None)
            finally:
                while torch._C._len_torch_function_stack() > depth:
                    torch._C._pop_torch_function_stack()
                taken, self._taken = self._taken, {}  # Their graph refers to this call.
                while self.matched:  # A result that is kept must not keep its operands alive.
                    self.matched.popitem()[1].matches = None
            self._write_back(taken)
        return result

    def with_factories(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls it so that even operations without a tensor, such as `zeros`, come to us."""
        depth, outer = torch._C._len_torch_dispatch_stack(), local.call
        try:
            local.call = self
            if not depth or torch._C._get_dispatch_stack_at(depth - 1) is not _OPERATIONS:
                torch._C._push_on_torch_dispatch_stack(_OPERATIONS)
            return function(*args, **kwargs)
        finally:
            local.call = outer
            while torch._C._len_torch_dispatch_stack() > depth:
                torch._C._pop_torch_dispatch_stack(None)

    @plainly
    def random_key(self, draw: Callable[[], Any]) -> Any:
        """From torch's generator, which its checkpointing and a resumed run set back."""
        return int(torch.randint(2**31, ()))

    def place_tensor(self, x: torch.Tensor) -> Any:
        goes_up = isinstance(x, DeviceTensor) or x.requires_grad or x.is_sparse or not is_small(x)
        return (tensor.to_device if goes_up else tensor.constant)(self.backend, x)

    def take(self, x: torch.Tensor, place: Any = None) -> torch.Tensor:
        """The tensor that stands for this one during the call."""
        if torch.autograd.forward_ad._current_level >= 0:
            raise Error("vkcompute has no forward-mode derivatives")
        if isinstance(x, DeviceTensor):
            if x.memory.backend is self.backend and not uses_twin(x):
                return x
            x = twin_of(x)
        with DisableTorchFunction(), torch._C._InferenceMode(False):  # It turns gradients on.
            if (key := (id(x), x.requires_grad)) not in self._taken:
                if (base := base_of(x)) is not None:  # Then both see the writes to either.
                    start = x.storage_offset() - base.storage_offset()
                    return self.take(base).as_strided(x.shape, x.stride(), start)
                stand_in = tensor.transfer(x, place or self.place_tensor, download)
                stand_in.memory.copied_by = () if is_dense(x) else RESHAPING
                self._taken[key] = x, stand_in
        return self._taken[key][1]

    @plainly
    def _write_back(self, taken: dict[object, Any]) -> None:
        for x, stand_in in taken.values():
            # `numpy()` counts as a write but mostly is none, and the original may be read-only.
            is_known = (memory := stand_in.memory).writes and is_constant(stand_in)
            is_same = is_known and tensor.host_view(stand_in).allclose(x, 0, 0, equal_nan=True)
            if memory.writes and (stand_in.requires_grad or not is_same):
                refuse_overlap(x, [other for other, _ in taken.values()])
                is_weight = x.is_leaf and x.requires_grad
                back = partial(tensor.to_device, self.backend)
                with torch.set_grad_enabled(torch.is_grad_enabled() and not is_weight):
                    x.copy_(tensor.transfer(stand_in, self.read, back))
            is_alike = not x.is_sparse and x.stride() == stand_in.stride()
            if is_alike and x.numel() == memory.size:  # A kept view follows its original.
                memory.twins = Twins(x)

    def read(self, x: torch.Tensor) -> Any:
        if mode.capture and isinstance(x, DeviceTensor) and not is_constant(x):
            if "_detect_is_causal_mask" in [frame.f_code.co_name for frame, _ in walk_stack(None)]:
                return plainly(torch.tensor)(False)  # nn.Transformer is right without knowing.
            raise Error(
                f"{self.location()} needs a tensor's values on the host, for control flow, a size "
                "or state that is no buffer. A capture cannot record that; call the model outside"
            )
        return download(x)

    def location(self) -> str:
        """The module whose code is running, or else the part of a backward pass."""
        names = {x: name for name, x in self.module.named_modules()} if self.module else {}
        for frame, _ in walk_stack(sys._getframe()):
            if isinstance(module := frame.f_locals.get("self"), torch.nn.Module):
                return f"{names.get(module) or 'the model itself'} ({type(module).__name__})"
        node = torch._C._current_autograd_node()
        return f"the derivative {node.name()}" if node else "the model"


@cache
def _name(func: Any) -> str | None:
    """Its name in our tables, or None if it needs no values. `x.data = y` is "set_data"."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__") and func.__self__.__name__ in _PROPERTIES_WITH_VALUES:
        return f"{name.strip('_')}_{func.__self__.__name__}"
    return None if name in _ABOUT_THE_TENSOR else name


def _layer(call: Call, name: str, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    tensors = tensors_in((args, kwargs)) if name in LAYERS and "out" not in kwargs else []
    if any(x.dtype.is_floating_point and not (is_constant(x) and is_small(x)) for x in tensors):
        return fused(call, LAYERS[name], *args, **kwargs)
    return func(*args, **kwargs)


class _Functions(TorchFunctionMode):
    """Sees torch's functions as the model calls them, above autograd."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call, name, kwargs = local.call, _name(func), kwargs or {}
        if torch._C._are_functorch_transforms_active():  # vmap's wrappers come off below autograd.
            name = None
        elif inspect.isfunction(func) and (func.__module__ in _WRAPPERS or name == "backward"):
            with self:  # The layers that it calls, or that a checkpoint runs again, must come here.
                return redispatch_function(func, types, *map_tensors(call.take, (args, kwargs)))
        with DisableTorchFunctionSubclass():
            if name is None:
                return func(*args, **kwargs)
            if not args and "input" in kwargs and (name in LAYERS or name in ABOVE_AUTOGRAD):
                args = (kwargs.pop("input"),)
            taken, options = map_tensors(call.take, (args, kwargs))
            run = partial(_layer, call, name, func)
            run = partial(ABOVE_AUTOGRAD[name], run) if name in ABOVE_AUTOGRAD else run
            operands = [*taken, *options.values()]
            result = with_fusions(call, name, operands, partial(run, *taken, **options))
            return args[0] if taken and result is taken[0] else result  # as in `self.count += 1`


class _Operations(TorchDispatchMode):
    _should_skip_dynamo = classmethod(lambda _: False)  # It takes seconds to import.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with DisableTorchFunction():
            return route(func)(local.call, args, kwargs or {})


_FUNCTIONS, _OPERATIONS = _Functions(), _Operations()


def _function_outside(_: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    if func is torch.autograd.grad:
        return redispatch_function(func, types, args, kwargs)
    if _name(func) is None:
        with DisableTorchFunctionSubclass():
            twin = getattr(args[0], "twin", None)
            if func.__name__ in ("requires_grad_", "__set__") and not args[0].requires_grad:
                twin = twin_of(args[0])
            # Hooks belong on the tensor itself, until a write gives its twin another history.
            is_a_copy = twin is None or isinstance(twin.grad_fn, tensor.Transfer._backward_cls)
            return func(args[0] if is_a_copy else twin, *args[1:], **kwargs)
    kept = [x for x in tensors_in((args, kwargs), DeviceTensor) if not x.is_result]
    in_backward = torch._C._current_graph_task_id() != -1  # as in a hook on one of its gradients
    if kept and (in_backward or any(x.memory.is_converted_state for x in kept)):
        return Call(kept[0].memory.backend).run(partial(func, *args, **kwargs))
    args, kwargs = map_tensors(twin_of, (args, kwargs), DeviceTensor)
    return func(*args, **kwargs)


def _operation_outside(_: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """The derivatives of an `on_device` model come this way."""
    kwargs, node = kwargs or {}, torch._C._current_autograd_node()
    with DisableTorchFunction():
        if type(getattr(node, "variable", None)) is torch.nn.Parameter:  # Its grad stays ordinary.
            on_host = twin_of if func._schema.is_mutable else download
            return func(*map_tensors(on_host, args, DeviceTensor), **kwargs)
        if not (node or local.call or func.is_view):  # A few functions skip __torch_function__.
            return func(*map_tensors(twin_of, args, DeviceTensor), **kwargs)
        backend = tensors_in((args, kwargs), DeviceTensor)[0].memory.backend
        return route(func)(local.call or Call(backend), args, kwargs)


def _reading(x: DeviceTensor, name: str, *args: Any, **kwargs: Any) -> Any:
    if uses_twin(x) or (not local.call and (x.is_result or name == "numpy")):
        return plainly(getattr(twin_of(x), name))(*args, **kwargs)
    if is_constant(x) and name == "numpy":  # The model may write to it.
        x.memory.array, x.memory.writes = None, x.memory.writes + 1
        return plainly(tensor.host_view(x).numpy)()
    plain = local.call.read(x) if local.call else download(x)
    result = plainly(getattr(plain, name))(*args, **kwargs)
    if name == "numpy":
        result.flags.writeable = False  # It is only a copy.
    return result


_class: Any = DeviceTensor
_class.__torch_function__ = classmethod(_function_outside)
_class.__torch_dispatch__ = classmethod(_operation_outside)
_class.__deepcopy__ = lambda x, _: x.detach().clone()
for _method in _READING.split():
    setattr(_class, _method, partialmethod(_reading, _method))
