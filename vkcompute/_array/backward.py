"""Reverse-mode differentiation: one walk over the graph, from the latest node to the earliest."""

from collections import Counter
from collections.abc import Iterator
from heapq import heappop, heappush
from typing import Any

from .._base.dtypes import FLOAT32
from .._base.errors import Error
from .._base.interrupts import held, interruptible
from .._base.tensor import Shape, Storage
from .._kernels.elementwise import COPY
from .arithmetic import ADD, add_into
from .array import Array, Parameter, backend_of, tensor_of, wrap
from .autograd import CHANGED, Fused, Node, Sparse, source_of
from .modes import mode, no_grad, refuse_reading
from .operands import apply, arrays, converted, filled


def summed_to(gradient: Array, shape: Shape) -> Array:
    """Undoes broadcasting."""
    if gradient.shape == shape:
        return gradient
    lengths = (1,) * (gradient.ndim - len(shape)) + shape
    axes = [axis for axis, n in enumerate(gradient.shape) if n != lengths[axis]]
    return (apply(COPY, gradient, over=axes) if axes else gradient).reshape(shape)


def _first_gradient(result: Array, given: Any) -> Array:
    if given is None:
        if result.size != 1:
            raise ValueError(
                f"backward() needs one number, such as a sum or mean, or else the gradient of "
                f"this array of shape {result.shape}"
            )
        return filled(backend_of(result), result.shape, 1.0)
    gradient = arrays(result, given)[1]
    if gradient.shape != result.shape:
        raise ValueError(f"the gradient has shape {gradient.shape}, and the array {result.shape}")
    return converted(gradient, FLOAT32)


def _checked_graph(root: Any) -> Counter[int]:
    """Checks it before any of it is freed. Counts the edges to each source, by its id."""
    waiting, uses = [root], Counter[int]()
    while waiting:
        if not isinstance(node := waiting.pop(), Node):
            continue
        if node.edges is None:
            raise Error("backward() has already run through this result; compute it again")
        for edge in node.edges:
            if not all(x.is_intact() for x in edge.saved if hasattr(x, "unpack")):
                raise Error(CHANGED)
            if id(edge.source) not in uses:
                waiting.append(edge.source)
            uses[id(edge.source)] += 1
    return uses


def _is_rearranged(term: Any, gradient: Array, shape: Shape) -> bool:
    """Whether it is a whole, row-major view of the gradient, as a transposition's may be."""
    return (
        isinstance(term, Array)
        and tensor_of(term).storage is tensor_of(gradient).storage
        and tensor_of(term).whole
        and term.shape == shape
    )


def _leaf_gradients(root: Any, first: Array, uses: Counter[int]) -> Iterator[tuple[Any, Array]]:
    """Each comes as soon as it is complete."""
    # By the id of a source: that, its gradient so far, and whether no other array shares that.
    gradients: dict[int, tuple[Any, Array, bool]] = {}
    waiting: list[tuple[int, Node]] = []
    backend = backend_of(first)

    def send(source: Any, shape: Shape, term: Array | Sparse | Fused, is_new: bool) -> None:
        _, total, is_own = gradients.pop(id(source), (None, None, False))
        if total is None and isinstance(source, Node):
            heappush(waiting, (-source.serial_number, source))
        if isinstance(term, Sparse):
            if total is None or not is_own:
                total = wrap(backend.zeros(shape)) if total is None else converted(total, FLOAT32)
            term.add_to(total)
            gradients[id(source)] = source, total, True
        elif isinstance(term, Fused):
            gradients[id(source)] = source, term.plus(*[total] * (total is not None)), True
        elif total is None:
            gradients[id(source)] = source, summed_to(term, shape), is_new
        else:
            term = summed_to(term, shape)
            total = add_into(total, term) if is_own else apply(ADD, total, term)
            gradients[id(source)] = source, total, True

    send(root, first.shape, first, False)
    while waiting:
        node = heappop(waiting)[1]
        (_, gradient, is_own), edges, node.edges = gradients.pop(id(node)), node.edges or [], None
        is_own = is_own and len(edges) == 1
        while edges:
            source, shape, pull_back, saved = edges.pop()
            saved = [x.unpack() if hasattr(x, "unpack") else x for x in saved]
            if (term := pull_back(gradient, *saved)) is not None:
                send(source, shape, term, is_own and _is_rearranged(term, gradient, shape))
            del term, saved
            uses[key := id(source)] -= 1
            if not uses[key] and not isinstance(source, Node) and key in gradients:
                yield gradients.pop(key)[:2]
    yield from (own[:2] for own in gradients.values())  # The root may be a leaf.


def _check_accumulator(leaf: Any, gradient: Array) -> None:
    if leaf.grad is not None and arrays(gradient, leaf.grad)[1].shape != gradient.shape:
        raise ValueError(
            f"a grad has shape {leaf.grad.shape}, and its array {gradient.shape}; set it to None"
        )


def _accumulate(leaf: Any, gradient: Array, adopted: set[Storage]) -> None:
    old, tensor = leaf.grad, tensor_of(gradient)
    if isinstance(leaf, Parameter) and not isinstance(leaf.data, Array):
        refuse_reading("the gradient of a NumPy parameter")
        leaf.grad = gradient.numpy() if old is None else old + gradient.numpy()
    elif isinstance(old, Array) and tensor_of(old).whole and old.dtype == FLOAT32.dtype:
        tensor_of(add_into(old, gradient)).storage.changed()
    elif old is not None:
        leaf.grad = apply(ADD, *arrays(old, gradient))
    elif not tensor.whole or tensor.storage in adopted:
        leaf.grad = converted(gradient, FLOAT32)
    else:
        adopted.add(tensor.storage)
        leaf.grad = wrap(tensor)


def backward(self: Array, gradient: Any = None) -> None:
    """Add to the `grad` of all that this was computed from.

    `gradient` is that of this array. It may be left out for a single number.
    """
    if not self.requires_grad:
        raise Error(
            "this array has no gradient to pass on: nothing that it came from has requires_grad, "
            "or it was made under no_grad() or in a captured function"
        )
    root = source_of(*arrays(self))
    uses, adopted = _checked_graph(root), set[Storage]()

    def walk() -> list[tuple[Any, Array]]:
        """All the gradients change together, or none. A capture is all or nothing anyway."""
        waiting = []
        for leaf, total in _leaf_gradients(root, _first_gradient(self, gradient), uses):
            _check_accumulator(leaf, total)
            old = leaf.grad
            if mode.capturing and isinstance(old, Array) and not tensor_of(old).storage.saved:
                _accumulate(leaf, total, adopted)  # This way it takes no memory until the end.
            else:
                waiting.append((leaf, total))
            del total
        return waiting

    with held, no_grad():
        leaves = interruptible(walk)
        for leaf, total in leaves:
            _accumulate(leaf, total, adopted)
