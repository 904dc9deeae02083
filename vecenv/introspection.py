"""Reads modules, classes and functions without running any of their code or importing anything.

`mirror/`, `isolation/` and `storage/` each follow an env's code for a purpose of their own. These
are the pieces that they have in common, together with `bytecode.py`.
"""

import contextlib
import random
import sys
from types import FunctionType
from typing import Any

import gymnasium
import numpy as np


def package_of(module: object) -> str:
    """The top-level package in a module's name: "a" for "a.b.c". A missing name gives "None"."""
    return str(module).partition(".")[0]


def namespace(value: object) -> dict[str, Any]:
    """An object's `__dict__`, or an empty dict. Unlike `vars`, this wakes no lazy module."""
    try:
        return object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return {}


def enclosed(function: FunctionType) -> dict[str, Any]:
    """By name, the values in a function's closure. An unassigned variable is left out."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            values[name] = cell.cell_contents
    return values


def env_classes(*, with_wrappers: bool) -> list[type]:
    """Every subclass of `gymnasium.Env` that has been defined, but for Gymnasium's own bases."""
    classes: list[type] = [gymnasium.Env]
    for cls in classes:
        if with_wrappers or cls is not gymnasium.Wrapper:
            classes += type.__subclasses__(cls)
    return [cls for cls in classes if cls.__module__ != gymnasium.Env.__module__]


def global_generators() -> dict[str, Any]:
    """By name, the generators behind `random`, `np.random` and, if it is imported, `torch`."""
    found = {"random": vars(random)["_inst"], "np.random": vars(np.random.mtrand)["_rand"]}
    torchs = getattr(sys.modules.get("torch"), "default_generator", None)
    return found if torchs is None else found | {"torch": torchs}
