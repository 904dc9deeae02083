"""What a function's code does with globals, attributes and imports, for a snapshot to follow."""

import functools
import types
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from vecenv.bytecode import Operation, nested, operations, uses

COMPUTING_NAMES = ("globals", "eval", "exec")
"""The built-in functions by which code can reach a global without naming it."""
_READERS_OF_ALL = {"vars", "asdict", "astuple"}


class GlobalsUsage(NamedTuple):
    """What a function, with its nested code, does with globals."""

    names: frozenset[str]
    """The globals that the function mentions."""
    changed: frozenset[str]
    """The globals that it assigns, or changes in place."""
    cached: frozenset[str]
    """The globals and attributes that it reads and then assigns, as in `if x is None: x = ...`."""

    @property
    def computes_names(self) -> bool:
        """Whether the function may reach a global by a name that its code does not show."""
        return not self.names.isdisjoint(COMPUTING_NAMES)


@functools.lru_cache(1024)
def usage(code: types.CodeType) -> GlobalsUsage:
    """What the function with this code does with globals."""
    cached = set()
    for inner in nested(code):
        read = set()
        for kind, name, _ in operations(inner):
            if kind in ("global", "attribute"):
                read.add(name)
            elif kind in ("set global", "set attribute") and name in read:
                cached.add(name)
    used = [each for each in uses(code) if each.root == "global"]
    names = frozenset(each.path[0] for each in used)
    return GlobalsUsage(names, frozenset(a.path[0] for a in used if a.change), frozenset(cached))


class Reads(NamedTuple):
    """The names and strings that some code reads."""

    globals: set[str]
    attributes: set[str]
    strings: set[str]
    imports: list[tuple[str, tuple[str, ...]]]
    """Each is a module, with its leading dots, and the names taken from it."""
    unpacked: set[str]
    """Variables and attributes that are read whole, as `x` is in `vars(x)` or `x.__dict__`."""
    searched: set[str]
    """Variables and attributes in which a computed name is looked up: `getattr(x, name)`."""


@functools.lru_cache(4096)
def reads(code: types.CodeType) -> Reads:
    """What a function reads, with all that is nested in it, or what a module's top level does."""
    found = Reads(set(), set(), set(), [], set(), set())
    for inner in [code] if code.co_name == "<module>" else nested(code):
        found.strings.update(_strings(inner.co_consts))
        steps = operations(inner)
        for at, (kind, name, _) in enumerate(steps):
            if kind == "import":
                level, taken = (each.value for each in steps[at - 2 : at])
                found.imports.append(("." * level + name, taken or ()))
            if kind not in ("global", "attribute"):
                continue
            (found.globals if kind == "global" else found.attributes).add(name)
            if name == "__dict__":
                found.unpacked.add(str(steps[at - 1].value))
            elif name in _READERS_OF_ALL or name == "getattr":
                subject, is_computed = _subject(steps[at + 1 : at + 12])
                if subject and name != "getattr":
                    found.unpacked.add(subject)
                elif subject and is_computed:
                    found.searched.add(subject)
    return found


def _subject(arguments: Sequence[Operation]) -> tuple[str | None, bool]:
    """The last name in a first argument such as `a.b.c`, and whether the second is computed."""
    if not (arguments and arguments[0].kind in ("global", "local", "cell")):
        return None, False
    end = 1
    while end < len(arguments) - 1 and arguments[end].kind == "attribute":
        end += 1
    # What follows a lone constant is a constant default, or the call.
    following = [each.kind for each in arguments[end : end + 2]]
    is_constant = following in (["constant", "constant"], ["constant", "call"])
    return arguments[end - 1].value, not is_constant


def _strings(constants: tuple | frozenset) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, tuple | frozenset):
            yield from _strings(constant)
