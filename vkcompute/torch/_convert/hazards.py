"""What a forward pass can do that its exported graph would lose without a word."""

import pickle
import random
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode

from ..._base.errors import Error, warn_once
from .attributes import Snapshot, restoring
from .detaching import Detaching, name_of, reads_only_a_property, tensors_in, written_by

READS_VALUES = "control flow or a size that depends on data"
_READS = ("item", "__int__", "__float__", "__index__", "tolist", "numpy", "__array__")
_GENERATORS = random.Random, np.random.Generator, np.random.RandomState
# They test whether their mask is causal, and are right without knowing.
_ONLY_LOOK_FOR_A_CAUSAL_MASK = (
    torch.nn.TransformerEncoder.forward,
    torch.nn.TransformerDecoder.forward,
)


class Refusal(Error):
    """Each problem is a description and the name of a module."""

    def __init__(self, root: torch.nn.Module, problems: Iterable[tuple[str, str]]) -> None:
        modules, places = dict(root.named_modules(remove_duplicate=False)), dict[str, Any]()
        for what, name in problems:
            place = f"{name or 'the model itself'} ({type(modules.get(name, root)).__name__})"
            places.setdefault(what, {})[place] = None
        lines = [f"\n  {what}, in {', '.join(own)}" for what, own in places.items()]
        super().__init__(f"{type(root).__name__} cannot be converted. It uses:" + "".join(lines))


def memory_of(x: torch.Tensor) -> int | None:
    """None for a tensor of the trace's own."""
    is_real = type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout == torch.strided
    return x.untyped_storage().data_ptr() or None if is_real else None


def problems_of_weights(root: torch.nn.Module) -> Iterator[tuple[str, str]]:
    first_at: dict[int, str] = {}
    for path, parameter in root.named_parameters():
        module, _, name = path.rpartition(".")
        if parameter.numel() and (first := first_at.setdefault(parameter.data_ptr(), path)) != path:
            yield f"the memory of {first} for another Parameter, {name}", module
        registers: Any = parameter.register_hook, parameter.register_post_accumulate_grad_hook
        for register in registers if parameter.requires_grad else ():
            with register(lambda _: None) as handle:  # Only a hook's handle leads to the others.
                if len(handle.hooks_dict_ref()) > 1:
                    yield f"a hook on the gradient of {name}", module


class Watch(TorchFunctionMode):
    """Runs a forward pass for a trace, and collects its problems.

    `originals` has the memory of the model's tensors, for which others stand in. With
    `guesses_values`, reading a tensor's values is a problem even if nothing comes of it.
    """

    def __init__(
        self, root: torch.nn.Module, originals: Container[int | None], guesses_values: bool
    ) -> None:
        super().__init__()
        self._root, self._originals, self.guesses_values = root, originals, guesses_values
        self.problems: list[tuple[str, str]] = []
        self._stack = [""]  # the names of the modules that are running, or that have raised
        self._history: set[Any] = set()  # the nodes of torch's autograd that have been seen
        self._read: dict[int, torch.Tensor] = {}
        self._guesses = Counter[str]()
        attributes = [x for module in root.modules() for x in vars(module).values()]
        self._generators = [x for x in attributes if isinstance(x, _GENERATORS)]
        self._random = self._random_states()

    def run(self, forward: Callable[[], list[Any]]) -> list[Any]:
        """`forward` calls the model, and returns the leaves of its result."""
        modules = dict(self._root.named_modules())
        with restoring(modules.values()) as before:
            for path, module in modules.items():
                enter = partial(self._enter, path)
                module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
                module.register_forward_hook(self._leave)
            try:
                with Detaching(self._note), self:
                    result = forward()
            except GuardOnDataDependentSymNode as error:
                self._note(READS_VALUES)
                raise RuntimeError(READS_VALUES) from error  # Else torch prints its whole graph.
            self._look_back(result)
            return self._keeping_state(result, dict(zip(modules, before, strict=True)))

    def _keeping_state(self, result: list[Any], before: dict[str, Snapshot]) -> list[Any]:
        """An assignment to a buffer becomes a write, which is the only form that a graph keeps."""
        writes = []
        for path, snapshot in before.items():
            for name, old in snapshot.changes():
                if not isinstance(old, torch.Tensor):
                    _warn_of_change(path, name)
                elif id(old) in self._read:
                    self.problems.append(
                        (f"state in the attribute {name}, which is no buffer", path)
                    )
            for name, old, new in snapshot.replaced_buffers():
                if old is None or (id(old) not in self._read and not _fits(new, old)):
                    _warn_of_change(path, name)
                elif _fits(new, old):
                    writes.append((old, new.detach().clone()))
                else:
                    self.problems.append((f"a new shape or type for the buffer {name}", path))
        if writes:  # It may have returned a buffer's old tensor.
            result = [x.clone() if isinstance(x, torch.Tensor) else x for x in result]
        for old, new in writes:
            old.copy_(new)
        return result

    def _note(self, what: str) -> None:
        self.problems.append((what, self._stack[-1]))

    def _enter(self, path: str, _: object, *arguments: Any) -> None:
        self._look_back(arguments)
        self._stack.append(path)

    def _leave(self, _: object, __: object, result: Any) -> None:
        self._look_back(result)
        self._stack.pop()

    def _look_back(self, values: Any) -> None:
        """At what the running module has done since the last look."""
        nodes: list[Any] = [x.grad_fn for x in tensors_in(values)]
        while nodes:
            if (node := nodes.pop()) is None or node in self._history:
                continue
            self._history.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                name = type(node).__name__.removesuffix("Backward")
                self._note(f"the autograd.Function {name}, whose backward cannot be exported")
        if (states := self._random_states()) != self._random:
            self._random = states
            self._note(
                "random numbers from Python or NumPy, or a seed, which would be used only once"
            )

    def _random_states(self) -> bytes:
        global_states = random.getstate(), np.random.get_state(), torch.initial_seed()  # noqa: NPY002
        return pickle.dumps((global_states, self._generators))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Only torch.cond compiles, and it is refused later.
        if torch.compiler.is_dynamo_compiling() or reads_only_a_property(name := name_of(func)):
            return func(*args, **kwargs)
        if name == "set data":
            return self._note("an assignment to .data")
        if name in ("register_hook", "backward", "grad"):
            self._note(f"{name}(), which needs torch's own autograd")
            return tuple(map(torch.zeros_like, tensors_in(args[1]))) if name == "grad" else None
        if name in ("requires_grad_", "set requires_grad") and args[0].requires_grad:
            if not (*args[1:], *kwargs.values(), True)[0]:
                self._note("freezing in the middle of the forward pass")
            return args[0]
        if name == "__bool__":
            return self._truth(args[0])
        if name in ("equal", "allclose"):
            return self._guess()
        if name in _READS and self.guesses_values:
            return self._guessed_values(name, args[0])
        given = tensors_in([args, kwargs])
        self._read |= {id(x): x for x in given}
        if any(memory_of(x) in self._originals for x in given):
            self._note("a weight or buffer that it reaches through a closure or a plain attribute")
        if outside := [*filter(memory_of, written_by(name, args, kwargs))]:
            self._note("state in a tensor that is no buffer")
            return outside[0]
        return func(*args, **kwargs)

    def _truth(self, x: torch.Tensor) -> bool:
        module = self._root.get_submodule(self._stack[-1])
        if type(module).forward in _ONLY_LOOK_FOR_A_CAUSAL_MASK:
            return False
        try:
            return bool(x)
        except GuardOnDataDependentSymNode:
            return self._guess()

    def _guess(self) -> bool:
        """In the place of data. It lets the pass go on to its other problems."""
        self._note(READS_VALUES)
        self._guesses[self._stack[-1]] += 1
        return self._guesses[self._stack[-1]] % 3 == 0  # Either kind of loop ends.

    def _guessed_values(self, method: str, x: torch.Tensor) -> Any:
        self._note(READS_VALUES)
        ones = np.ones([*map(int, x.shape)], np.float32 if x.is_floating_point() else int)
        return ones if method == "numpy" else getattr(ones, method)()


def _warn_of_change(path: str, name: str) -> None:
    """It may be only a cache or a note, so it is not refused."""
    full_name = f"{path}.{name}".lstrip(".")
    warn_once(
        f"The forward pass changes {full_name}, but in the converted model every call starts from "
        "its old value. If a later call needs it, keep it in a buffer of a fixed shape."
    )


def _fits(new: Any, old: torch.Tensor) -> bool:
    return new is not None and (new.shape, new.dtype) == (old.shape, old.dtype)
