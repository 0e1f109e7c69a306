"""Reverse-mode differentiation: one walk over the graph, from the latest node to the earliest."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from heapq import heappop, heappush
from itertools import count
from math import inf
from typing import Any
from weakref import WeakSet

from .._base.dtypes import FLOAT32
from .._base.errors import Error
from .._base.interrupts import held
from .._base.nests import map_nest
from .._base.tensor import Shape, Storage
from .._engine.trace import local
from .._kernels.elementwise import COPY
from .arithmetic import ADD, add_into
from .array import Array, Parameter, backend_of, tensor_of, wrap
from .autograd import CHANGED, Edge, Fused, InPlace, Node, source_of
from .modes import in_mode, no_grad, refuse_reading
from .operands import apply, arrays, converted, filled, type_of
from .shapes import reshaped
from .sparse import SparseGradient, add_to_dense, densified, summed


def summed_to(gradient: Array, shape: Shape) -> Array:
    """Undoes broadcasting."""
    if gradient.shape == shape:
        return gradient
    lengths = (1,) * (gradient.ndim - len(shape)) + shape
    axes = [axis for axis, n in enumerate(gradient.shape) if n != lengths[axis]]
    return reshaped(apply(COPY, gradient, over=axes) if axes else gradient, shape)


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


def _edges(root: Any) -> list[tuple[Node, Edge]]:
    """All that lead from the root, each once. It checks them, so it comes before any is freed."""
    waiting, seen, found = [root], set[int](), []
    while waiting:
        if not isinstance(node := waiting.pop(), Node):
            continue
        if node.edges is None:
            raise Error(
                "backward() has already run through this result; compute it again. After one "
                "optimizer's minimize(), any other needs only its step()."
            )
        for edge in node.edges:
            for x in edge.saved:
                if hasattr(x, "unpack") and not x.is_intact():
                    raise Error(CHANGED)
            if id(edge.source) not in seen:
                seen.add(id(edge.source))
                waiting.append(edge.source)
            found.append((node, edge))
    return found


def _root(result: Array) -> Any:
    if not result.requires_grad:
        raise Error(
            "this array has no gradient to pass on: nothing that it came from has requires_grad, "
            "or it was made under no_grad() or in a captured function"
        )
    return source_of(*arrays(result))


def _is_rearranged(term: Any, gradient: Array, shape: Shape) -> bool:
    """Whether it is a whole, row-major view of the gradient, as a transposition's may be."""
    return (
        isinstance(term, Array)
        and tensor_of(term).storage is tensor_of(gradient).storage
        and tensor_of(term).whole
        and term.shape == shape
    )


def _leaf_gradients(root: Any, first: Array, uses: Counter[int]) -> Iterator[tuple[Any, Any, int]]:
    """Each comes as soon as it is complete, with the serial number of the node that is under way.

    `uses` counts the edges to each source, by its id. Run it outside autocast, since the forward
    pass has settled the types.
    """
    # By the id of a source: that, its gradient so far, and whether no other array shares that.
    gradients: dict[int, tuple[Any, Any, bool]] = {}
    waiting: list[tuple[int, Node]] = []
    backend = backend_of(first)

    def send(source: Any, shape: Shape, term: Any, is_new: bool) -> None:
        _, total, is_own = gradients.pop(id(source), (None, None, False))
        if total is None and isinstance(source, Node):
            heappush(waiting, (-source.serial_number, source))
        if type(term) is SparseGradient:
            if isinstance(source, Node) or isinstance(total, Array):
                term = InPlace(partial(add_to_dense, gradient=term))
        elif type(total) is SparseGradient:
            total, is_own = densified(total), True
        if type(term) is SparseGradient:
            gradients[id(source)] = source, term if total is None else summed(total, term), True
        elif isinstance(term, InPlace):
            if total is None or not is_own or type_of(total) is not FLOAT32:
                total = wrap(backend.zeros(shape)) if total is None else converted(total, FLOAT32)
            term.add_to(total)
            gradients[id(source)] = source, total, True
        elif isinstance(term, Fused):
            gradients[id(source)] = source, term.plus() if total is None else term.plus(total), True
        elif total is None:
            gradients[id(source)] = source, summed_to(term, shape), is_new
        else:
            term = summed_to(term, shape)
            type_ = type_of(total) if type_of(total) is type_of(term) else FLOAT32
            is_own = is_own and type_of(total) is type_
            total = add_into(total, term) if is_own else apply(ADD, total, term, type_=type_)
            gradients[id(source)] = source, total, True

    send(root, first.shape, first, False)
    while waiting:
        node = heappop(waiting)[1]
        (_, gradient, is_own), edges, node.edges = gradients.pop(id(node)), node.edges or [], None
        is_own = is_own and len(edges) == 1
        while edges:
            source, shape, pull_back, saved, _ = edges.pop()
            saved = [x.unpack() if hasattr(x, "unpack") else x for x in saved]
            if (term := pull_back(gradient, *saved)) is not None:
                send(source, shape, term, is_own and _is_rearranged(term, gradient, shape))
            del term, saved
            uses[key := id(source)] -= 1
            if not uses[key] and not isinstance(source, Node) and key in gradients:
                yield *gradients.pop(key)[:2], node.serial_number
    yield from ((*own[:2], -1) for own in gradients.values())  # The root may be a leaf.


def _check_accumulator(leaf: Any, gradient: Any) -> None:
    if (old := leaf.grad) is None:
        return
    own, other = (x.values if type(x) is SparseGradient else x for x in (gradient, old))
    other = arrays(own, other)[1]
    if (old if type(old) is SparseGradient else other).shape != gradient.shape:
        raise ValueError(
            f"a grad has shape {leaf.grad.shape}, and its array {gradient.shape}; set it to None"
        )


def _is_on_host(leaf: Any) -> bool:
    return isinstance(leaf, Parameter) and not isinstance(leaf.data, Array)


def _accumulate_sparse(leaf: Any, gradient: Any) -> None:
    if _is_on_host(leaf):
        refuse_reading("the gradient of a NumPy parameter")
    total = gradient if leaf.grad is None else summed(leaf.grad, gradient)
    leaf.grad = map_nest(
        lambda x: x.numpy() if isinstance(x, Array) and _is_on_host(leaf) else x, total
    )


def _accumulate(leaf: Any, gradient: Any, adopted: WeakSet[Storage]) -> None:
    if type(gradient) is Array and gradient.dtype != FLOAT32.dtype:
        gradient = converted(gradient, FLOAT32)
    if SparseGradient in (type(old := leaf.grad), type(gradient)):
        return _accumulate_sparse(leaf, gradient)
    tensor = tensor_of(gradient)
    if _is_on_host(leaf):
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
    root, adopted = _root(self), WeakSet[Storage]()
    uses = Counter([id(edge.source) for _, edge in _edges(root)])

    def walk() -> list[tuple[Any, Array]]:
        """All the gradients change together, or none. A capture is all or nothing anyway."""
        waiting = []
        for leaf, total, _ in _leaf_gradients(root, _first_gradient(self, gradient), uses):
            _check_accumulator(leaf, total)
            old = leaf.grad
            if (
                local.trace is not None
                and isinstance(old, Array)
                and not tensor_of(old).storage.saved
            ):
                _accumulate(leaf, total, adopted)  # This way it takes no memory until the end.
            else:
                waiting.append((leaf, total))
            del total
        return waiting

    with held, no_grad():
        leaves = in_mode(walk, autocast=None)
        for leaf, total in leaves:
            _accumulate(leaf, total, adopted)


class PullBack:
    """A result's derivative, for another autograd, which may use it more than once.

    It maps the result's gradient to those of the leaves, by their ids, and changes no `grad`.
    """

    def __init__(self, result: Array) -> None:
        self._root = source_of(result)
        self._edges = _edges(self._root)

    def __call__(self, gradient: Array) -> dict[int, Any]:
        edges: dict[Node, list[Edge]] = {}
        for node, edge in self._edges:
            node.edges = edges.setdefault(node, [])
            node.edges.append(edge)
        uses = Counter([id(edge.source) for _, edge in self._edges])
        return {id(leaf): x for leaf, x, _ in _leaf_gradients(self._root, gradient, uses)}


class EarlyGradients:
    """A backward pass during which leaves may be changed. Making one only checks the graph."""

    def __init__(self, loss: Array) -> None:
        if loss.size != 1:
            raise ValueError(f"the loss must be one number, not an array of shape {loss.shape}")
        self._loss, self._root, self._uses = loss, _root(loss), Counter[int]()
        # By a leaf's id, whether its gradient will be sparse.
        self.is_sparse = {} if isinstance(self._root, Node) else {id(self._root): False}
        # By a storage's serial number, that of the last node in the pass that reads it.
        self._last_readers: dict[int, float] = {}
        for node, edge in _edges(self._root):
            self._uses[key := id(edge.source)] += 1
            if not isinstance(edge.source, Node):
                self.is_sparse[key] = self.is_sparse.get(key, True) and edge.is_sparse
            for number in (n for x in edge.saved if hasattr(x, "unpack") for n in x.storages()):
                self._last_readers[number] = min(
                    self._last_readers.get(number, inf), node.serial_number
                )

    def _last_reader(self, leaf: Any) -> float:
        if _is_on_host(leaf):  # A checkpoint might read it again, and would not say so.
            return -1
        data = leaf.data if isinstance(leaf, Parameter) else leaf
        return self._last_readers.get(tensor_of(data).storage.serial_number, inf)

    def accumulate(self) -> Iterator[Any]:
        """Gives each leaf once its `grad` is complete, and no derivative needs its values."""
        first, adopted = _first_gradient(self._loss, None), WeakSet[Storage]()
        waiting: list[tuple[float, int, Any]] = []
        order = count()
        gradients = _leaf_gradients(self._root, first, self._uses)
        while found := in_mode(lambda: next(gradients, None), autocast=None):
            leaf, total, now = found
            _check_accumulator(leaf, total)
            _accumulate(leaf, total, adopted)
            del found, total
            heappush(waiting, (-self._last_reader(leaf), next(order), leaf))
            while waiting and -waiting[0][0] > now:
                yield heappop(waiting)[2]
        yield from (leaf for _, _, leaf in sorted(waiting))
