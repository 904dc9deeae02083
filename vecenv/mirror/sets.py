"""Sets of strings that keep the order in which the script iterates over them.

That order follows the strings' hashes, and no fresh interpreter can be given the script's secret
for hashing. A set that an env builds for itself therefore has the worker's order.
"""

from collections.abc import Iterator
from typing import Any


class _InOrder:
    """A mixin for a set that yields its first members in their given order, and then any others."""

    order: dict[str, None]

    def __iter__(self) -> Iterator[Any]:
        order = vars(self).get("order", {})
        members: Any = super()
        yield from (member for member in order if members.__contains__(member))
        yield from (member for member in members.__iter__() if member not in order)

    def __reduce_ex__(self, protocol: object) -> tuple:
        return in_order, (list(self), isinstance(self, frozenset))

    def __repr__(self) -> str:
        return f"{{{repr(list(self))[1:-1]}}}"


class _Set(_InOrder, set):
    pass


class _FrozenSet(_InOrder, frozenset):
    pass


def is_set_of_strings(value: Any) -> bool:
    """Whether a value is a set of several strings, whose order depends on the hash seed."""
    is_set = type(value) in (set, frozenset, _Set, _FrozenSet)
    return is_set and len(value) > 1 and all(type(member) is str for member in value)


def in_order(members: list[str], frozen: bool) -> set[str] | frozenset[str]:
    """A set that iterates in the order of `members`: a plain one, if that happens to do so."""
    plain = frozenset(members) if frozen else set(members)
    if list(plain) == members:
        return plain
    ordered = _FrozenSet(members) if frozen else _Set(members)
    ordered.order = dict.fromkeys(members)
    return ordered
