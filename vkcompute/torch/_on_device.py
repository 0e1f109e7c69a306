"""A torch module that stays as it is, while its forward and backward passes run on the device.

torch's autograd has one graph, in which a tensor's way to the device, or back, is a node.
"""

import inspect
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from types import MethodType
from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import _StopRecomputationError

from .._array.compute import Compute, backend_behind, named_compute
from .._base.device_info import DeviceInfo
from .._base.dtypes import refuse_rounding
from .._base.errors import warn_once
from .._base.interrupts import held
from .._base.nests import leaves_of
from .._engine.backend import Backend
from ._checks import check_module
from ._compiling import untraced
from ._convert.call import Call, local
from ._convert.fused import FusedLayer
from ._convert.tensor import DeviceTensor, Transfer, is_small, to_device, upload, view_of
from ._convert.twins import twin_of
from ._tensors import briefly_as_numpy, has_foreign_memory, plainly

_Module = TypeVar("_Module", bound=torch.nn.Module)
_LARGEST_EARLY_RESULT = 1024
_uploaded = weakref.WeakKeyDictionary[Any, dict[Any, Any]]()  # by storage
_uploading = threading.RLock()


def _pack_hooks() -> list[Any]:
    """The function, if any, that now takes what autograd saves."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return [hooks[0]] if hooks and inspect.isfunction(hooks[0]) else []


@plainly
def _is_resident(x: Any) -> bool:
    """Whether it is all of a weight or buffer that has gone up before, as for another module."""
    return (storage := x.untyped_storage()) in _uploaded and x.nbytes == storage.nbytes()


@plainly
def _resident(backend: Backend, x: Any) -> Any:
    """The array of a weight or buffer, which goes up only if it has changed.

    A write through `.data` raises no version. But any write ends a copy-on-write state, and with no
    other owner that costs nothing.
    """
    if has_foreign_memory(x):
        return upload(backend, x)
    storage = x.untyped_storage()
    arrays = _uploaded.setdefault(storage, {})  # Weights may share a storage.
    if not torch._C._is_cow_tensor(x):  # type: ignore[attr-defined]
        arrays.clear()
        # Any owner but `x` and `storage` may have handed its address out, as DLPack does.
        if torch._C._storage_Use_Count(storage._cdata) > 2:
            return upload(backend, x)
    if (form := (backend, x.storage_offset(), x.shape, x.stride(), x.dtype)) not in arrays:
        arrays[form] = upload(backend, x)
        _watch(x)  # The upload takes its address, which counts as a write.
    return arrays[form]


def _watch(x: Any) -> None:
    """Puts its storage in the copy-on-write state."""
    x.detach()._lazy_clone()


class _ModuleCall(Call):
    def __init__(self, backend: Backend, module: torch.nn.Module) -> None:
        super().__init__(backend, module)
        self._buffers = {*map(id, module.buffers())}
        self._new_call = partial(_ModuleCall, backend, module)
        self._seen_hooks = weakref.WeakSet[Any](_pack_hooks())  # One around the call is not ours.

    def take(self, x: torch.Tensor, place: Any = None) -> torch.Tensor:
        """If this is within a new checkpoint, its second run will be a call too."""
        for hook in _pack_hooks():
            if hook not in self._seen_hooks:
                self._seen_hooks.add(hook)
                frame: Any = inspect.getclosurevars(hook).nonlocals.get("frame")
                if hasattr(frame, "recompute_fn"):
                    frame.recompute_fn = partial(_second_run, self._new_call, frame.recompute_fn)
        return super().take(x, place)

    def place_tensor(self, x: torch.Tensor) -> Any:
        if isinstance(x, DeviceTensor) or x.is_sparse:
            return super().place_tensor(x)
        is_state = type(x) is torch.nn.Parameter or id(x) in self._buffers or _is_resident(x)
        if not is_state or (is_small(x) and not x.dtype.is_floating_point):  # such as a count
            return super().place_tensor(x)
        with _uploading:
            return to_device(self.backend, x, _resident)

    def _place_input(self, x: torch.Tensor) -> Any:
        if x.dtype == torch.float64:
            refuse_rounding(briefly_as_numpy(x))
        return to_device(self.backend, x)

    def forward(self, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        def take(x: Any) -> Any:
            return self.take(x) if isinstance(x, torch.Tensor) else x

        def call() -> Any:
            return forward(self.module, *map(take, args), **{k: take(x) for k, x in kwargs.items()})

        first_node = torch._C._autograd._get_sequence_nr()
        for x in leaves_of((args, kwargs)):
            if isinstance(x, torch.Tensor) and x.dtype.is_floating_point:
                self.take(x, self._place_input)
        results = self.run(call)
        with torch._C.DisableTorchFunction():
            used = self._visit_graph(results, first_node)

            def as_result(x: DeviceTensor) -> Any:
                """One that others come from stays in their graph, for its hooks and gradient."""
                x.is_result = True
                is_wanted = x is results or x.numel() <= _LARGEST_EARLY_RESULT
                if not is_wanted or (x.grad_fn, x.output_nr) in used:
                    return x
                original = _viewed_original(x)
                return twin_of(x) if original is None else view_of(original, x)

            return tree_map_only(DeviceTensor, as_result, results)

    def _visit_graph(self, results: Any, first_node: int) -> set[tuple[Any, int]]:
        """Returns its edges. The `backward` of each `autograd.Function` becomes a call too."""
        waiting = [x.grad_fn for x in leaves_of(results) if isinstance(x, DeviceTensor)]
        seen, edges = {None}, set[tuple[Any, int]]()
        while waiting:
            node: Any = waiting.pop()
            if node not in seen and node._sequence_nr() >= first_node:
                seen.add(node)
                sources = [edge for edge in node.next_functions if edge[0] is not None]
                edges.update(sources)
                waiting += [source for source, _ in sources]
                if getattr(node, "_forward_cls", FusedLayer) not in (FusedLayer, Transfer):
                    node.apply = partial(_custom_backward, self._new_call, weakref.ref(node))
        return edges


def _viewed_original(x: Any) -> Any:
    """The input or weight that a result is a view of, as after Flatten, so that writes reach it.

    None if a hook or an `autograd.Function` could lie between the two.
    """
    node, twins = x.grad_fn, x.memory.twins
    if node is None or twins is None or twins.original is None or twins.original() is None:
        return None
    source = node if hasattr(node, "_forward_cls") else node.next_functions[0][0]
    is_watched = any(z.retains_grad or z._backward_hooks for z in (x, x._base) if z is not None)
    if x.memory.writes:  # As after ReLU(inplace=True). The original has been given this history.
        is_direct = x._base is None and not twins.original().is_leaf
    else:
        is_direct = getattr(source, "_forward_cls", None) is Transfer
    return twins.original() if is_direct and not is_watched else None


def _second_run(new_call: Callable[[], Call], function: Callable[..., Any], *args: Any) -> None:
    def until_it_has_enough() -> None:
        with suppress(_StopRecomputationError):
            function(*args)

    new_call().run(until_it_has_enough)


def _custom_backward(new_call: Callable[[], Call], node: Any, *gradients: Any) -> Any:
    call = new_call()
    return call.run(partial(type(node()).apply, node(), *gradients))


@untraced
def _call(compute: Compute, module: torch.nn.Module, *forward_and_arguments: Any) -> Any:
    with held:
        return _ModuleCall(backend_behind(compute), module).forward(*forward_and_arguments)


def _is_wrapped(module: torch.nn.Module) -> bool:
    function = getattr(module.forward, "__func__", None)
    return function is not None and getattr(function, "_wrapper", None) is function


class _Root:
    """A module's weak reference to its whole model. It follows a deep copy, but not a pickle."""

    def __init__(self, model: torch.nn.Module | None) -> None:
        self.model = (lambda: None) if model is None else weakref.ref(model)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Root":
        return _Root(memo.get(id(self.model())))

    def __reduce__(self) -> Any:
        return tuple, ()


def _wrap_forward(module: torch.nn.Module, compute: Compute) -> None:
    bound: Any = module.forward
    inner: Any = getattr(bound, "__func__", lambda _, *args, **kwargs: bound(*args, **kwargs))
    inner = inner.__wrapped__ if _is_wrapped(module) else inner

    @wraps(inner)
    def forward(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if local.call is not None:
            return inner(self, *args, **kwargs)
        root = vars(self).get("_on_device_root")
        if root and (model := root.model()) is not None and not _is_wrapped(model):
            _wrap_forward(model, compute)
            warn_once(
                f"The forward of {type(model).__name__} was replaced after on_device, as TRL's "
                "trainers do. What it computes outside its submodules runs on the CPU for one "
                "call. To avoid that, call on_device after making the trainer."
            )
        return _call(compute, self, inner, args, kwargs)

    # As a method by this name, it follows a deep copy, and a pickle has the class's own.
    vars(forward)["_wrapper"], forward.__name__ = forward, "forward"
    module.forward = MethodType(forward, module)


def on_device(module: _Module, device: str | DeviceInfo | Compute | None = None) -> _Module:
    """The same module, whose forward and backward passes now run on the device.

    Its parameters, gradients and results stay tensors on the CPU, so any torch loop can train it.
    """
    check_module(module, "on_device")
    compute = named_compute(device)
    for x in (*module.parameters(), *module.buffers()):
        if not x.is_sparse and has_foreign_memory(x) and not x.is_shared():
            x.data = x.data.clone()  # `from_pretrained` leaves weights in a mapped file.
        if not (x.is_sparse or x.is_shared()):
            _uploaded.pop(x.untyped_storage(), None)
            _watch(x)
    for part in module.modules():
        vars(part)["_on_device_root"] = _Root(module)
        _wrap_forward(part, compute)
    return module
