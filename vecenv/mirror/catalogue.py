"""The modules that the parent has imported: where each came from, and which are the user's."""

import contextlib
import functools
import os
import sys
import types
from typing import Any, NamedTuple

from vecenv.introspection import env_classes, namespace, package_of
from vecenv.mirror.script import Outline
from vecenv.pickling import has_no_source

_PACKAGES = "-packages" + os.sep
FOUNDATIONS = {"gymnasium", "numpy", "torch", "vecenv"}
"""Packages that never count as the user's, even where they run from a checkout."""
_STANDARD = (os.path.dirname(os.__file__) + os.sep, os.path.join(sys.base_prefix, "DLLs"))
_IMMUTABLE = (type(None), bool, int, float, complex, str, bytes, tuple, frozenset)
_PICKLED_BY_NAME = (type, types.FunctionType, types.ModuleType)


class Origin(NamedTuple):
    """Where the parent found a module."""

    file: str | None = None
    folders: list[str] | None = None
    mirrored: bool = False
    """Whether workers get its globals, as they do if it is the user's or defines an env."""
    alias: str | None = None
    """The module that this is another name for."""
    outline: Outline | None = None
    """The outline of a module that the script made by hand."""


class Catalogue:
    """Lists the user's modules, and each library's top-level package, which finds the rest."""

    def __init__(self) -> None:
        self.origins: dict[str, Origin] = {}
        self._homes: dict[int, tuple[str, str]] | None = None
        self.users: set[str] = set()
        """The names of the script and of the modules that belong to no library."""
        self._libraries, self._installed = _installations(tuple(map(str, sys.path)))
        # Scripts change these as they do their own modules: `lunar_lander.FPS = 25`.
        with_envs = {cls.__module__ for cls in env_classes(with_wrappers=False)}
        for name, module in sys.modules.copy().items():
            top = package_of(name)
            if top.startswith("__") or top == "vecenv":
                continue
            if self.is_users(name, namespace(module).get("__file__")):
                self.users.add(name)
            mirrored = name in with_envs or name in self.users
            listed = mirrored or (name == top and top not in sys.stdlib_module_names)
            if listed and (origin := _origin(name, module, mirrored)):
                self.origins[name] = origin
        self.mirrored = [name for name, origin in self.origins.items() if origin.mirrored]
        """The names of the modules whose globals workers get."""
        self.outlines = {n: each.outline for n, each in self.origins.items() if each.outline}
        """By name, the outlines of the modules that no other process can import."""
        self.outlines["__main__"] = Outline.of(sys.modules["__main__"])
        self.users.update(self.outlines, ["__mp_main__"])

    def is_users(self, name: str, file: object) -> bool:
        """Whether a module lies outside all libraries, or was installed from a local folder."""
        top = package_of(name)
        outside = isinstance(file, str) and not (
            file.startswith(self._libraries) or _PACKAGES in file
        )
        return top not in FOUNDATIONS and (outside or top in self._installed)

    def home(self, value: object) -> tuple[str, str] | None:
        """The first of the user's modules to hold this mutable object, and its name there."""
        if self._homes is None:
            self._homes = {}
            for module in self.mirrored:
                for name, held in globals_of(sys.modules.get(module)).items():
                    kind = type(held)
                    if kind not in _IMMUTABLE and not issubclass(kind, _PICKLED_BY_NAME):
                        self._homes.setdefault(id(held), (module, name))
        return self._homes.get(id(value))


def globals_of(module: object) -> dict[str, Any]:
    """A copy of a module's globals, without Python's own, such as `__name__`."""
    found = namespace(module).copy()
    return {key: found[key] for key in found if str(key).isidentifier() and key[:2] != "__"}


def _origin(name: str, module: object, mirrored: bool) -> Origin | None:
    found = namespace(module)
    real_name, file = found.get("__name__"), found.get("__file__")
    if isinstance(real_name, str) and real_name != name and sys.modules.get(real_name) is module:
        return Origin(alias=real_name)
    if has_no_source(name):
        return Origin(outline=Outline.of(module))
    folders = None
    with contextlib.suppress(Exception):
        folders = [os.path.abspath(folder) for folder in found["__path__"]]
    if isinstance(file, str):
        return Origin(os.path.abspath(file), folders, mirrored)
    return Origin(folders=folders) if folders else None


@functools.cache
def _installations(path: tuple[str, ...]) -> tuple[tuple[str, ...], set[str]]:
    """The folders of libraries, and the top-level names that `pip install .` put among them."""
    folders, names = list(_STANDARD), set[str]()
    for folder in path:
        with contextlib.suppress(OSError):
            records = [name for name in os.listdir(folder) if name.endswith(".dist-info")]
            folders += [os.path.join(folder, "")] if records else []
            names.update(*(_installed_from_a_folder(os.path.join(folder, r)) for r in records))
    return tuple(folders), names


def _installed_from_a_folder(record: str) -> set[str]:
    def read(name: str) -> str:
        with open(os.path.join(record, name), encoding="utf-8", errors="replace") as file:
            return file.read()

    with contextlib.suppress(OSError):  # conda's packages were all built in folders.
        if "dir_info" in read("direct_url.json") and not read("INSTALLER").startswith("conda"):
            return {line.split("/")[0].split(".")[0] for line in read("RECORD").splitlines()}
    return set()
