"""Reads a compute shader's interface from its SPIR-V."""

import operator
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache

from ..._base.errors import ShaderError
from .spirv_codes import MAGIC, Decoration, Op, StorageClass

_COMPUTE_MODEL = 5
_LOCAL_SIZE_MODE, _LOCAL_SIZE_ID_MODE = 17, 38
_WORKGROUP_SIZE_BUILT_IN = 25
_BFLOAT16_ENCODING = 0
_ARITHMETIC: dict[int, Callable[[int, int], int]] = {
    Op.I_ADD: operator.add,
    Op.I_SUB: operator.sub,
    Op.I_MUL: operator.mul,
    **dict.fromkeys((Op.U_DIV, Op.S_DIV), lambda a, b: a // (b or 1)),
    Op.SHIFT_LEFT_LOGICAL: lambda a, b: a << b % 32,
    Op.SHIFT_RIGHT_LOGICAL: lambda a, b: a >> b % 32,
}
_MAX_NESTING = 8
_MAX_BYTES = 2**64


@dataclass(frozen=True)
class Buffer:
    binding: int  # or, of one that is passed by its address, the offset among the push constants
    name: str
    uniform: bool
    written: bool
    min_bytes: int
    scalar: str | None  # a NumPy code such as "f4", or None if it holds several types


@dataclass(frozen=True)
class PushConstant:
    name: str
    offset: int
    scalar: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class SpecConstant:
    id: int
    name: str | None
    scalar: str  # a NumPy code, or "?" for a bool


@dataclass(frozen=True)
class CooperativeMatrix:
    use: int  # 0 for the left operand, 1 for the right, 2 for the sums
    rows: int
    columns: int
    scalar: str


@dataclass(frozen=True)
class Shader:
    name: str
    code: bytes = field(repr=False)
    version: tuple[int, int]  # of SPIR-V
    entry_point: str
    buffers: tuple[Buffer, ...]  # in binding order
    push_constants: tuple[PushConstant, ...]
    references: tuple[Buffer, ...]  # the push constants that hold a buffer's address
    push_bytes: int
    spec_constants: tuple[SpecConstant, ...]
    local_size: tuple[int, ...]
    width_id: int | None  # of the specialization constant that gives local_size_x, if one does
    shared_bytes: int
    matrices: tuple[CooperativeMatrix, ...]  # those whose sizes are plain enough to work out
    has_loops: bool
    capabilities: frozenset[int]
    extensions: frozenset[str]


@dataclass(frozen=True)
class _Type:
    size: int = 0
    scalar: str | None = None
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    members: tuple[int, ...] | None = None
    matrix: bool = False


def reflect(code: bytes, name: str, specialization: Mapping[int, bytes] | None = None) -> Shader:
    """Raises ShaderError if the code is damaged, or has an interface that cannot be served.

    Sizes follow the specialization constants: those given by id, and the others' defaults.
    """
    try:
        return _Module(code, specialization or {}).describe(name)
    except _UnsupportedError as error:
        raise ShaderError(f"{name}: {error}") from None
    except (LookupError, ValueError) as error:
        raise ShaderError(f"{name} is not valid SPIR-V: {error!r}") from error


class _UnsupportedError(Exception):
    pass


def _instructions(code: bytes) -> Iterator[tuple[int, tuple[int, ...]]]:
    if len(code) < 20 or len(code) % 4:
        raise ValueError(f"{len(code)} bytes are not a header and whole words")
    words = struct.unpack(f"<{len(code) // 4}I", code)
    if words[0] != MAGIC:
        raise ValueError("the magic number is wrong")
    at = 5
    while at < len(words):
        length, opcode = divmod(words[at], 1 << 16)
        if length == 0 or at + length > len(words):
            raise ValueError(f"the instruction at word {at} is cut short")
        yield opcode, words[at + 1 : at + length]
        at += length


@lru_cache(maxsize=64)
def without_precise(code: bytes) -> bytes:
    """The same module, less the decorations that GLSL's `precise` gives."""
    kept = [
        word
        for opcode, words in _instructions(code)
        if (opcode, words[1:]) != (Op.DECORATE, (Decoration.NO_CONTRACTION,))
        for word in ((len(words) + 1) << 16 | opcode, *words)
    ]
    return code[:20] + struct.pack(f"<{len(kept)}I", *kept)


def _string(words: tuple[int, ...]) -> str:
    return struct.pack(f"<{len(words)}I", *words).partition(b"\0")[0].decode()


class _Module:
    """The declarations of a module. SPIR-V declares before use, so one pass is enough."""

    def __init__(self, code: bytes, specialization: Mapping[int, bytes]) -> None:
        self.code = code
        self.specialization = specialization
        # Keyed by an id, or by a struct's id and a member's index.
        self.names: dict[int | tuple[int, int], str] = {}
        self.decorations: dict[int | tuple[int, int], dict[int, int]] = defaultdict(dict)
        self.types: dict[int, _Type] = defaultdict(_Type)
        self.pointees: dict[int, int] = {}
        self.addresses: set[int] = set()  # the types that point to a buffer
        self.constants: dict[int, int] = {}
        self.composites: dict[int, tuple[int, ...]] = {}
        self.spec_constants: dict[int, SpecConstant] = {}
        self.variables: list[tuple[int, int, int]] = []
        self.entry_points: dict[int, str] = {}
        self.local_sizes: dict[int, tuple[int, ...]] = {}
        self.size_constants: tuple[int, ...] = ()  # They take the place of the local size.
        self.matrices: list[CooperativeMatrix] = []
        self.has_loops = False
        self.capabilities: set[int] = set()
        self.extensions: set[str] = set()
        self.functions: set[int] = set()
        self.callees: set[int] = set()
        opcode = None
        for opcode, words in _instructions(code):
            self._note(opcode, words)
        if opcode != Op.FUNCTION_END or not self.functions >= {*self.callees, *self.entry_points}:
            raise ValueError("the code ends early")

    def _note(self, opcode: int, words: tuple[int, ...]) -> None:
        match opcode:
            case Op.CAPABILITY:
                self.capabilities.add(words[0])
            case Op.EXTENSION:
                self.extensions.add(_string(words))
            case Op.ENTRY_POINT if words[0] == _COMPUTE_MODEL:
                self.entry_points[words[1]] = _string(words[2:])
            case Op.EXECUTION_MODE if words[1] == _LOCAL_SIZE_MODE:
                self.local_sizes[words[0]] = words[2], words[3], words[4]
            case Op.EXECUTION_MODE_ID if words[1] == _LOCAL_SIZE_ID_MODE:
                self.size_constants = words[2], words[3], words[4]
            case Op.NAME:
                self.names[words[0]] = _string(words[1:])
            case Op.MEMBER_NAME:
                self.names[words[0], words[1]] = _string(words[2:])
            case Op.DECORATE:
                self.decorations[words[0]][words[1]] = words[-1]
            case Op.MEMBER_DECORATE:
                self.decorations[words[0], words[1]][words[2]] = words[-1]
            case Op.CONSTANT:
                self.constants[words[1]] = words[2]
            case Op.SPEC_CONSTANT:
                self._note_spec_constant(words[1], self.types[words[0]].scalar, words[2])
            case Op.SPEC_CONSTANT_TRUE | Op.SPEC_CONSTANT_FALSE:
                self._note_spec_constant(words[1], "?", opcode == Op.SPEC_CONSTANT_TRUE)
            case Op.SPEC_CONSTANT_OP if words[2] == Op.COMPOSITE_EXTRACT:
                if members := self.composites.get(words[3]):
                    self.constants[words[1]] = self.constants.get(members[words[4]], 1)
            case Op.SPEC_CONSTANT_OP if words[2] in _ARITHMETIC:
                left, right = (self.constants.get(words[i], 1) for i in (3, 4))
                self.constants[words[1]] = _ARITHMETIC[words[2]](left, right) % 2**32
            case Op.CONSTANT_COMPOSITE | Op.SPEC_CONSTANT_COMPOSITE:
                self.composites[words[1]] = words[2:]
                if self.decorations[words[1]].get(Decoration.BUILT_IN) == _WORKGROUP_SIZE_BUILT_IN:
                    self.size_constants = words[2], words[3], words[4]
            case Op.TYPE_POINTER | Op.TYPE_FORWARD_POINTER:
                if opcode == Op.TYPE_POINTER:
                    self.pointees[words[0]] = words[2]
                if words[1] == StorageClass.PHYSICAL_STORAGE_BUFFER:
                    self.addresses.add(words[0])
                    self.types[words[0]] = _Type(8)
            case Op.TYPE_COOPERATIVE_MATRIX if self.constants.keys() >= set(words[3:6]):
                rows, columns, use = (self.constants[word] for word in words[3:6])
                if scalar := self.types[words[1]].scalar:
                    self.matrices.append(CooperativeMatrix(use, rows, columns, scalar))
            case Op.LOOP_MERGE:
                self.has_loops = True
            case Op.VARIABLE:
                self.variables.append((words[1], self.pointees[words[0]], words[2]))
            case Op.FUNCTION:
                self.functions.add(words[1])
            case Op.FUNCTION_CALL:
                self.callees.add(words[2])
            case _ if Op.TYPE_BOOL <= opcode <= Op.TYPE_STRUCT:
                declared = self.types[words[0]] = self._type(opcode, words)
                if len(declared.shape) > _MAX_NESTING or declared.size > _MAX_BYTES:
                    raise ValueError(f"type {words[0]} is too large")

    def _note_spec_constant(self, result: int, scalar: str | None, default: int) -> None:
        self.constants[result] = default
        if scalar and (id_ := self.decorations[result].get(Decoration.SPEC_ID)) is not None:
            self.spec_constants[result] = SpecConstant(id_, self.names.get(result), scalar)
            if id_ in self.specialization:
                self.constants[result] = int.from_bytes(self.specialization[id_], "little")

    def _type(self, opcode: int, words: tuple[int, ...]) -> _Type:
        match opcode:
            case Op.TYPE_BOOL:
                return _Type(4, "u4")
            case Op.TYPE_FLOAT if words[1:] == (16, _BFLOAT16_ENCODING):
                return _Type(2, "bfloat16")
            case Op.TYPE_INT | Op.TYPE_FLOAT:
                kind = "f" if opcode == Op.TYPE_FLOAT else "ui"[words[2]]
                size = {8: 1, 16: 2, 32: 4, 64: 8}[words[1]]
                return _Type(size, f"{kind}{size}")
            case Op.TYPE_VECTOR:
                return self._repeat(words, words[2])
            case Op.TYPE_MATRIX:
                return replace(self._repeat(words, words[2]), matrix=True)
            case Op.TYPE_ARRAY:
                # A length that takes more than plain arithmetic to compute counts as 1.
                return self._repeat(words, self.constants.get(words[2], 1))
            case Op.TYPE_RUNTIME_ARRAY:
                return self._repeat(words, 0)
            case Op.TYPE_STRUCT:
                return self._struct(words[0], words[1:])
        return _Type()

    def _repeat(self, words: tuple[int, ...], count: int) -> _Type:
        item = self.types[words[1]]
        stride = self.decorations[words[0]].get(Decoration.ARRAY_STRIDE, item.size)
        return replace(
            item, size=count * stride, shape=(count, *item.shape), strides=(stride, *item.strides)
        )

    def _struct(self, struct_id: int, members: tuple[int, ...]) -> _Type:
        size, scalars = 0, set()
        for index, member_id in enumerate(members):
            member = self._laid_out(member_id, self.decorations[struct_id, index])
            offset = self.decorations[struct_id, index].get(Decoration.OFFSET, size)
            size = max(size, offset + member.size)
            scalars.add(member.scalar)
        return _Type(size, scalars.pop() if len(scalars) == 1 else None, members=members)

    def _laid_out(self, type_id: int, decorations: dict[int, int]) -> _Type:
        """A member's type. The layout of a matrix is given by the struct that holds it."""
        member = self.types[type_id]
        if not member.matrix or Decoration.MATRIX_STRIDE not in decorations:
            return member
        major, minor = decorations[Decoration.MATRIX_STRIDE], member.strides[-1]
        by_rows = Decoration.ROW_MAJOR in decorations
        strides = (*member.strides[:-2], *((minor, major) if by_rows else (major, minor)))
        size = member.size if len(strides) > 2 else major * member.shape[1 if by_rows else 0]
        return replace(member, strides=strides, size=size)

    def describe(self, name: str) -> Shader:
        if len(self.entry_points) != 1:
            raise _UnsupportedError(f"it has {len(self.entry_points)} compute entry points, not 1")
        ((entry_id, entry_point),) = self.entry_points.items()
        buffers: dict[int, Buffer] = {}
        push_block, shared_bytes = None, 0
        for variable, type_id, storage in self.variables:
            if storage in (StorageClass.UNIFORM, StorageClass.STORAGE_BUFFER):
                buffer = self._buffer(variable, type_id, storage)
                buffers[buffer.binding] = _merge(buffers.get(buffer.binding, buffer), buffer)
            elif storage == StorageClass.PUSH_CONSTANT:
                push_block = type_id
            elif storage == StorageClass.WORKGROUP:
                shared_bytes += self.types[type_id].size
            elif storage == StorageClass.UNIFORM_CONSTANT:
                raise _UnsupportedError("images and samplers are not supported; use buffers")
        members = [] if push_block is None else list(self._push_constants(push_block))
        width = self.spec_constants.get(self.size_constants[0]) if self.size_constants else None
        return Shader(
            name=name,
            code=self.code,
            version=(self.code[6], self.code[5]),
            entry_point=entry_point,
            buffers=tuple(buffers[binding] for binding in sorted(buffers)),
            push_constants=tuple(m for m in members if isinstance(m, PushConstant)),
            references=tuple(m for m in members if isinstance(m, Buffer)),
            push_bytes=0 if push_block is None else -(-self.types[push_block].size // 4) * 4,
            spec_constants=tuple(self.spec_constants.values()),
            local_size=tuple(self.constants[result] for result in self.size_constants)
            or self.local_sizes[entry_id],
            width_id=None if width is None else width.id,
            shared_bytes=shared_bytes,
            matrices=tuple(self.matrices),
            has_loops=self.has_loops,
            capabilities=frozenset(self.capabilities),
            extensions=frozenset(self.extensions),
        )

    def _buffer(self, variable: int, type_id: int, storage: int) -> Buffer:
        block, decorations = self.types[type_id], self.decorations[variable]
        binding = decorations[Decoration.BINDING]
        name = self.names.get(variable) or self.names.get(type_id) or f"binding {binding}"
        if decorations.get(Decoration.DESCRIPTOR_SET, 0) != 0:
            raise _UnsupportedError(f"buffer {name} is not in set 0, the only one supported")
        if block.members is None or block.shape:
            raise _UnsupportedError(f"{name} is an array of buffers; give each its own binding")
        # Before SPIR-V 1.3, a storage buffer was a uniform marked as BufferBlock.
        uniform = (
            storage == StorageClass.UNIFORM
            and Decoration.BUFFER_BLOCK not in self.decorations[type_id]
        )
        read_only = Decoration.NON_WRITABLE in decorations or self._is_read_only(type_id)
        return Buffer(binding, name, uniform, not (uniform or read_only), block.size, block.scalar)

    def _is_read_only(self, struct_id: int) -> bool:
        members = self.types[struct_id].members
        return members is not None and all(
            Decoration.NON_WRITABLE in self.decorations[struct_id, i] for i in range(len(members))
        )

    def _push_constants(self, block: int) -> Iterator[PushConstant | Buffer]:
        for index, member_id in enumerate(self.types[block].members or ()):
            decorations = self.decorations[block, index]
            member = self._laid_out(member_id, decorations)
            name = self.names.get((block, index))
            if not name:
                raise _UnsupportedError("its push constants have no names; do not strip the SPIR-V")
            offset = decorations[Decoration.OFFSET]
            if member_id in self.addresses:
                pointee = self.pointees[member_id]
                written, target = not self._is_read_only(pointee), self.types[pointee]
                yield Buffer(offset, name, False, written, target.size, target.scalar)
            elif member.members is not None or member.scalar is None:
                raise _UnsupportedError(
                    f"push constant {name} is a struct or an array of addresses; list its members"
                )
            else:
                yield PushConstant(name, offset, member.scalar, member.shape, member.strides)


def _merge(first: Buffer, second: Buffer) -> Buffer:
    """Two declarations of one binding, which view it as different types."""
    return replace(
        first,
        written=first.written or second.written,
        min_bytes=max(first.min_bytes, second.min_bytes),
        scalar=first.scalar if first.scalar == second.scalar else None,
    )
