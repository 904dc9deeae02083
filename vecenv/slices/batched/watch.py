"""Notices when a user's wrapper has replaced a method or a part of the objects around it."""

from collections.abc import Iterable
from operator import is_
from typing import Any

_PARTS = ("env", "func", "model", "data", "physics", "task", "action_space", "render_mode")


class Watch:
    """For some of one env's objects, each given with the names of its methods.

    It is asked in each step, so the usual answer takes no Python for each object.
    """

    def __init__(self, objects: Iterable[tuple[Any, frozenset[str]]]) -> None:
        pairs = [(vars(instance), methods) for instance, methods in objects]
        self._attributes = [attributes for attributes, _ in pairs]
        self._methods = [methods for _, methods in pairs]
        self._sizes = [*map(len, self._attributes)]
        parts = [(each, name) for each in self._attributes for name in _PARTS if name in each]
        self._holders = [holder for holder, _ in parts]
        self._names = [name for _, name in parts]
        self._parts = [holder[name] for holder, name in parts]

    def intact(self) -> bool:
        sizes = [*map(len, self._attributes)]
        if sizes != self._sizes:  # Only a new attribute can hide a method.
            if not all(map(frozenset.isdisjoint, self._methods, self._attributes)):
                return False
            self._sizes = sizes
        return all(map(is_, map(dict.get, self._holders, self._names), self._parts))
