"""The files and folders that an env was built with, which are the new run's after a load."""

import functools
import os
import pathlib
import re
import types
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np

from vecenv.storage import classes
from vecenv.storage.attributes import ATOMS, NOT_STATE, children, few_children, fields_of

Paths = dict[str, tuple[str | None, bool]]
"""By its place in the env, each short text and each path left unset, and whether it is a path.

A text is listed either way, since only one of two runs may show that it names a folder.
"""

_LONGEST = 4096
_DEPTH = 3  # How far below a layer's attribute a path is looked for.
_NUMBERS = ATOMS - {str, type(None)}
_DATA = (np.ndarray, gymnasium.Space)
_NO_PATHS = NOT_STATE | {"metadata"}
_PATH_NAME = re.compile(r"(dir|directory|folder|path|file|filename|(\b|_)out)$", re.IGNORECASE)


def paths_of(layers: Sequence[object]) -> Paths:
    """The texts in these layers that may name files or folders."""
    found: Paths = {}
    seen = set(map(id, layers))

    def visit(place: str, value: object, depth: int) -> None:
        if isinstance(value, str | pathlib.PurePath):
            if len(text := os.fspath(value)) < _LONGEST:
                found[place] = text, is_path(place, value)
        elif value is None:
            if _PATH_NAME.search(place):
                found[place] = None, False
        elif depth and id(value) not in seen and not isinstance(value, _DATA):
            seen.add(id(value))
            for key, child in few_children(value):
                if type(child) not in _NUMBERS:
                    visit(f"{place}.{key}", child, depth - 1)

    for index, layer in enumerate(layers):
        skipped = _NO_PATHS | classes.construction(type(layer)).drawn
        for name, value in fields_of(layer).items():
            if type(value) not in _NUMBERS and name not in skipped:
                visit(f"layer {index}.{name}", value, _DEPTH)
    return found


def is_path(place: str, value: object) -> bool:
    """Whether a value names a file or folder, to judge by its type, its text and its place."""
    if not isinstance(value, str):
        return isinstance(value, pathlib.PurePath)
    if not value or "\n" in value or "\0" in value:
        return False
    if _PATH_NAME.search(place) or os.path.isabs(value):
        return True
    first, separator, _ = value.replace(os.sep, "/").partition("/")
    return bool(separator or re.search("out|log|save", place)) and os.path.isdir(first)


def relocate(
    loaded: dict[int, dict[str, Any]], layers: Sequence[object], old: Paths, new: Paths
) -> None:
    """In the attributes that were loaded, put the new run's paths in place of the old."""
    changed = {
        place: (old[place][0], text)
        for place, (text, is_one) in new.items()
        if place in old and old[place][0] != text and (is_one or old[place][1])
    }
    moves = {before: now for before, now in changed.values() if before and now}
    longest_first = sorted(moves, key=len, reverse=True)
    seen = set(map(id, layers))

    def moved(place: str, text: str | None) -> str | None:
        if place in changed and changed[place][0] == text:
            return changed[place][1]
        if text is None:
            return None
        for start in longest_first:
            folder = start.rstrip(os.sep) + os.sep
            if text.startswith(folder):
                return os.path.join(moves[start], text.removeprefix(folder))
            if text == start and os.sep in start:
                return moves[start]
        return text

    def visit(place: str, value: object, depth: int) -> object:
        if value is None or type(value) is str or isinstance(value, pathlib.PurePath):
            before = None if value is None else os.fspath(value)
            if (text := moved(place, before)) == before:
                return value
            return text if value is None or text is None else type(value)(text)
        if depth and type(value) not in ATOMS and id(value) not in seen:
            seen.add(id(value))
            for key, child in list(children(value)):
                if (other := visit(f"{place}.{key}", child, depth - 1)) is not child:
                    value = _with_child(value, key, other)
        return value

    for depth, attributes in loaded.items() if changed else ():
        visit(f"layer {depth}", attributes, _DEPTH + 1)


def _with_child(holder: Any, key: Any, child: object) -> Any:
    """The holder with another child under `key`: itself if it can be changed, or else a copy."""
    if isinstance(holder, tuple):
        return tuple.__new__(type(holder), (*holder[:key], child, *holder[key + 1 :]))
    if isinstance(holder, types.FunctionType):
        if isinstance(key, int):
            holder.__defaults__ = _with_child(holder.__defaults__, key, child)
        else:
            (holder.__closure__ or ())[holder.__code__.co_freevars.index(key)].cell_contents = child
    elif isinstance(holder, functools.partial):
        args = _with_child(holder.args, key, child) if isinstance(key, int) else holder.args
        keywords = holder.keywords | ({key: child} if key in holder.keywords else {})
        function: Any = child if key == "func" else holder.func
        return functools.partial(function, *args, **keywords)
    elif isinstance(holder, dict):
        holder[key if key in holder else list(holder)[key]] = child
    elif isinstance(key, int):
        holder[key] = child
    else:
        object.__setattr__(holder, key, child)
    return holder
