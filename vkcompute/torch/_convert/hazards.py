"""What a forward pass can do that its exported graph would lose without a word."""

import pickle
import random
import re
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode

from ..._base.errors import Error, warn_once
from ..._base.nests import leaves_of

READS_VALUES = "control flow or a size that depends on data"
_IN_PLACE = re.compile(r".*[^_]_|__(setitem|i(add|sub|mul|div|truediv|pow|and|or))__")
_READS = ("item", "__int__", "__float__", "__index__", "tolist", "numpy", "__array__")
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


@contextmanager
def unchanged_attributes(root: torch.nn.Module) -> Iterator[None]:
    before = [(vars(module), dict(vars(module))) for module in root.modules()]
    try:
        yield
    finally:
        for attributes, old in before:
            attributes.clear()
            attributes.update(old)


def _tensors(values: Any) -> list[torch.Tensor]:
    return [x for x in leaves_of(values) if isinstance(x, torch.Tensor)]


def _random_states() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))  # noqa: NPY002


class Watch(TorchFunctionMode):
    """Follows a forward pass, and collects its problems.

    It also spells out `no_grad()` and `.data` as `detach()`, which the graph keeps. `originals`
    has the ids of the model's tensors, for which others stand in during a trace.
    """

    def __init__(
        self, root: torch.nn.Module, originals: Container[int], guesses_values: bool
    ) -> None:
        super().__init__()
        self._originals, self.guesses_values = originals, guesses_values
        self.problems: list[tuple[str, str]] = []
        self._stack = [""]  # the names of the modules that are running, or that have raised
        self._root, self._random = root, b""
        self._history: set[Any] = set()  # the nodes of torch's autograd that have been seen
        self._detached: dict[int, object] = {}  # the storages of tensors that have a gradient
        self._read: dict[int, torch.Tensor] = {}
        self._guesses = Counter[str]()

    def run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self._random = _random_states()
        modules = dict(self._root.named_modules())
        with unchanged_attributes(self._root), ExitStack() as hooks:
            before = {name: dict(vars(module)) for name, module in modules.items()}
            for name, module in modules.items():
                enter = partial(self._enter, name)
                hooks.enter_context(
                    module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
                )
                hooks.enter_context(module.register_forward_hook(self._leave))
            try:
                with self:
                    result = self._root(*args, **kwargs)
            except GuardOnDataDependentSymNode as error:
                self._note(READS_VALUES)
                raise RuntimeError(READS_VALUES) from error  # Else torch prints its whole graph.
            self._look_back(result)
            for name, module in modules.items():
                self._compare(name, before[name], vars(module))
        return result

    def _note(self, what: str) -> None:
        self.problems.append((what, self._stack[-1]))

    def _enter(self, name: str, _: object, *arguments: Any) -> None:
        self._look_back(arguments)
        self._stack.append(name)

    def _leave(self, _: object, __: object, result: Any) -> None:
        self._look_back(result)
        self._stack.pop()

    def _look_back(self, values: Any) -> None:
        """At what the running module has done since the last look."""
        nodes: list[Any] = [x.grad_fn for x in _tensors(values)]
        while nodes:
            if (node := nodes.pop()) is None or node in self._history:
                continue
            self._history.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                name = type(node).__name__.removesuffix("Backward")
                self._note(f"the autograd.Function {name}, whose backward cannot be exported")
        if (states := _random_states()) != self._random:
            self._random = states
            self._note("random numbers from Python or NumPy, which would be drawn only once")

    def _compare(self, module: str, before: dict[str, Any], after: dict[str, Any]) -> None:
        for name, old in before.items():
            new = after.get(name)
            if isinstance(old, torch.Tensor) and new is not old and id(old) in self._read:
                self.problems.append((f"state in the attribute {name}, which is no buffer", module))
            elif type(old) in (int, float) and type(new) in (int, float) and new != old:
                warn_once(
                    f"The forward pass changes {f'{module}.{name}'.lstrip('.')}, but in the "
                    f"converted model it stays {old}. Make it a buffer if it matters."
                )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # In torch.cond, which is refused later.
            return func(*args, **kwargs or {})
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        attribute = getattr(getattr(func, "__self__", None), "__name__", "")
        if name == "__get__" and attribute == "data":
            func = torch.Tensor.detach
        elif name == "__get__" and attribute not in ("T", "mT"):
            return func(*args, **kwargs)
        elif name == "__set__" and attribute == "data":
            return self._note("an assignment to .data")
        elif name in ("register_hook", "backward"):
            return self._note(f"{name}(), which needs torch's own autograd")
        elif name == "__bool__":
            return self._truth(args[0])
        elif name in ("equal", "allclose"):
            return self._guess()
        elif name in _READS and self.guesses_values:
            self._guess()
            ones = np.ones([*map(int, args[0].shape)], "f4" if args[0].is_floating_point() else int)
            return ones if name == "numpy" else getattr(ones, name)()
        given = _tensors([args, kwargs])
        self._read |= {id(x): x for x in given}
        is_tracked = torch.is_grad_enabled() and func is not torch.Tensor.detach
        hidden = [] if is_tracked else [x for x in given if x.requires_grad]
        self._detached |= {id(own := x.untyped_storage()): own for x in hidden}
        if any(id(x) in self._originals for x in given):
            self._note("a weight or buffer that it reaches through a closure or a plain list")
        writes = _IN_PLACE.fullmatch(name) or kwargs.get("inplace")
        for x in _tensors([args[:1] if writes else (), kwargs.get("out")]):
            if id(x.untyped_storage()) in self._detached and not (is_tracked and x.requires_grad):
                self._note(f"{name} under no_grad() or .data, on a tensor that has a gradient")
        if not hidden or func is torch.Tensor.detach:
            return func(*args, **kwargs)
        twins = {id(x): x.detach() for x in hidden}
        args, kwargs = _replaced(args, twins), _replaced(kwargs, twins)
        result = func(*args, **kwargs)
        return next((x for x in hidden if twins[id(x)] is result), result)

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


def _replaced(value: Any, twins: dict[int, torch.Tensor]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_replaced(item, twins) for item in value)
    if type(value) is dict:
        return {key: _replaced(item, twins) for key, item in value.items()}
    return twins.get(id(value), value)
