"""What a function does with its globals, as far as its bytecode shows."""

import dis
import functools
import types
from collections.abc import Iterator
from typing import NamedTuple

_MUTATORS = {"add", "append", "clear", "extend", "insert", "pop", "remove", "setdefault", "update"}
_ENDS_OF_A_TARGET = ("STORE_", "CALL", "POP_", "RETURN_", "JUMP", "FOR_ITER")


class GlobalsUsage(NamedTuple):
    names: frozenset[str]
    """The globals that it mentions."""
    changed: frozenset[str]
    """Those that it assigns, or changes in place."""
    cached: frozenset[str]
    """The globals and attributes that it reads and then assigns, as in `if x is None: x = ...`."""

    @property
    def computes_names(self) -> bool:
        return not self.names.isdisjoint(("globals", "eval", "exec"))


@functools.lru_cache(1024)
def usage(code: types.CodeType) -> GlobalsUsage:
    names, changed, cached = set(), set(), set()
    for inner in _nested(code):
        instructions = list(dis.get_instructions(inner))
        read = set()
        for at, instruction in enumerate(instructions):
            operation, name = instruction.opname, instruction.argval
            if operation in ("LOAD_GLOBAL", "LOAD_ATTR"):
                read.add(name)
            elif operation in ("STORE_GLOBAL", "STORE_ATTR") and name in read:
                cached.add(name)
            if operation.endswith("_GLOBAL"):
                names.add(name)
                if operation != "LOAD_GLOBAL" or _is_target(instructions[at + 1 : at + 12]):
                    changed.add(name)
    return GlobalsUsage(frozenset(names), frozenset(changed), frozenset(cached))


def names_in_functions(module: types.CodeType) -> set[str]:
    """Globals and attributes alike, which is far quicker than telling them apart."""
    return {name for code in _nested(module) if code is not module for name in code.co_names}


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _is_target(following: list[dis.Instruction]) -> bool:
    """Whether what was just loaded is the `x` of `x.a = 1`, `x[k] += 1` or `x.update()`."""
    depth = 1
    for instruction in following:
        operation = instruction.opname
        if operation in ("LOAD_ATTR", "LOAD_METHOD") and instruction.argval in _MUTATORS:
            return depth == 1
        if operation.startswith(_ENDS_OF_A_TARGET):
            if operation in ("STORE_ATTR", "STORE_SUBSCR"):
                return depth == (1 if operation == "STORE_ATTR" else 2) or _updates(following)
            return False
        depth += dis.stack_effect(instruction.opcode, instruction.arg)
    return False


def _updates(following: list[dis.Instruction]) -> bool:
    """An augmented assignment copies its target first."""
    return any(each.opname.startswith(("COPY", "DUP_TOP")) for each in following[:4])
