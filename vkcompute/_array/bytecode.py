"""Which outer variables and which attributes a function's code can touch."""

import dis
import re
from enum import Enum
from functools import lru_cache
from types import CodeType
from typing import NamedTuple


class Use(Enum):
    VALUE = "anything"
    SIZE = "len(x) or x.shape"
    COUNT = "x += 1 or x[0] += 1"
    LOG = "x.append(...)"
    ASSIGNMENT = "x = ..."


class Uses(NamedTuple):
    variables: frozenset[tuple[str, bool, Use]]  # a name, whether it is a global, and a use
    attributes: frozenset[str]  # that are read or assigned
    methods: frozenset[str]  # that are called
    counters: frozenset[str]  # attributes, as in x.name += 1


_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_STORES = ("STORE_GLOBAL", "STORE_DEREF", "DELETE_GLOBAL", "DELETE_DEREF")
# These match what follows a variable's load, as Python 3.10 to 3.14 spell it.
_CONSTANT = r"LOAD_(CONST|SMALL_INT) [^\n]*\n"
_ITEM = rf"{_CONSTANT}(DUP_TOP_TWO \n|(COPY \n){{2}})BINARY_(SUBSCR |OP \[\])\n"
_COUNT = re.compile(rf"({_ITEM})?{_CONSTANT}(INPLACE_ADD|BINARY_OP \+=)")
_LOG = re.compile(r"LOAD_(ATTR|METHOD) (append|add)\n")
_SIZE = re.compile(r"LOAD_ATTR (shape|size|ndim)\n")


def _spelt(step: dis.Instruction) -> str:
    return f"{step.opname} {step.argval if step.opcode in dis.hasname else step.argrepr}\n"


def _use(before: str, after: str) -> Use:
    if _SIZE.match(after) or (before == "LOAD_GLOBAL len\n" and re.match("(PRE)?CALL", after)):
        return Use.SIZE
    return Use.COUNT if _COUNT.match(after) else Use.LOG if _LOG.match(after) else Use.VALUE


@lru_cache(1024)
def uses_of(code: CodeType) -> Uses:
    """With those of the functions that are defined within it."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    lines = [*map(_spelt, steps)]
    variables, attributes, methods, counters = set(), set(), set(), set()
    for i, step in enumerate(steps):
        name, use = step.argval, _use(lines[i - 1], "".join(lines[i + 1 : i + 7]))
        if step.opname in _LOADS + _STORES:
            is_global = not step.opname.endswith("DEREF")
            variables.add((name, is_global, use if step.opname in _LOADS else Use.ASSIGNMENT))
        elif step.opname == "LOAD_METHOD" or "NULL|self" in step.argrepr:
            methods.add(name)
        elif step.opname == "LOAD_ATTR" and use is Use.COUNT:
            counters.add(name)
        elif step.opcode in dis.hasname and not (step.opname == "STORE_ATTR" and name in counters):
            attributes.add(name)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = uses_of(constant)
            variables |= inner.variables
            attributes |= inner.attributes
            methods |= inner.methods
            counters |= inner.counters
        elif isinstance(constant, str | tuple):  # as in hasattr(x, "name"), or a class pattern
            attributes.update(constant if isinstance(constant, tuple) else [constant])
    return Uses(
        frozenset(variables), frozenset(attributes), frozenset(methods), frozenset(counters)
    )
