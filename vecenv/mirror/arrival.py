"""Installs a snapshot in a worker or a replay. Each module gets its state as it is imported."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
import signal
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec, SourceFileLoader, all_suffixes
from typing import Any, NamedTuple, cast

import gymnasium

from vecenv import pickling
from vecenv.errors import VecEnvError
from vecenv.mirror import fetching, patches, script, store
from vecenv.mirror.catalogue import Origin
from vecenv.mirror.libraries import LIBRARIES
from vecenv.mirror.logs import Follower, Logs
from vecenv.mirror.modules import Updater


class Program(NamedTuple):
    """What a worker sets up before it builds an env."""

    script: script.Outline
    origins: dict[str, Origin]
    logs: Logs
    settings: dict[str, Any]
    patches: dict[str, list[patches.Patch]]
    environ: tuple[tuple[str, str], ...] = ()
    """For a replay, the environment variables that the envs' code names."""


def install(address: store.Address) -> None:
    """Make this process see the script as it was in the snapshot at `address`."""
    _install(store.connect(address).entries["program",])


def signal_handler(number: int) -> Callable[[int, types.FrameType | None], object]:
    """The script's handler for the signal of a timer."""
    path = (f"handler of {signal.Signals(number).name}",)
    try:
        return fetching.fetch("signal", path)
    except fetching.Unsent as reason:
        raise VecEnvError(fetching.problem("signal", path, reason)) from None


@contextlib.contextmanager
def replaying(copy: bytes) -> Iterator[list[str]]:
    """`install` for the length of a replay, from the bytes of a store. No log file is written.

    Yields:
        The paths of the temporary files that hold the store meanwhile.
    """
    scripts: dict[str, types.ModuleType] = {
        name: sys.modules[name] for name in ("__main__", "__mp_main__") if name in sys.modules
    }
    finders, registered = sys.meta_path[:], gymnasium.registry.copy()
    with contextlib.closing(store.Store(copy)) as thawed, warnings.catch_warnings():
        program: Program = store.connect(thawed.address).entries["program",]
        added = {name: value for name, value in program.environ if name not in os.environ}
        try:
            os.environ.update(added)
            _install(program._replace(logs=program.logs._replace(loggers={})))
            yield thawed.paths_on_disk
        finally:
            for name in added:
                os.environ.pop(name, None)
            sys.modules.update(scripts)
            sys.meta_path[:] = finders
            gymnasium.registry.update(registered)
            pickling.parent_has_the_script = True


def _install(program: Program) -> None:
    script.install(program.script)
    pickling.parent_has_the_script = store.reader().live
    finder = _Finder(program)
    sys.meta_path.insert(0, finder)
    for name in sorted(finder.libraries & sys.modules.keys()):
        finder.configure(name)
    for name in sorted(finder.updater.modules & sys.modules.keys()):
        finder.updater.update(sys.modules[name])


class _Finder:
    """An import hook that finds modules where the parent did, and gives them the parent's state."""

    def __init__(self, program: Program) -> None:
        self._origins, self._settings = program.origins, program.settings
        self._patches = program.patches
        self.libraries = self._settings.keys() | self._patches.keys()
        """The modules to `configure` once they are imported."""
        self._logs, self.updater = Follower(program.logs), Updater(program.origins)
        self._unconfigured: list[str] = []
        self._depth = 0

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not (name in self._origins or name in self.libraries or name in self.updater.modules):
            return None
        origin = self._origins.get(name, Origin())
        if origin.alias:
            return ModuleSpec(name, cast(Any, _Sourceless(origin)))
        # Only those after this one: an earlier hook may be what is asking.
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is None or (origin.mirrored and spec.origin != origin.file):
            spec = _where_the_parent_found(name, origin) or spec
        spec = _as_it_was(name, origin) or spec
        if spec is not None and spec.has_location and hasattr(spec.loader, "exec_module"):
            spec.loader = cast(Any, _Watched(spec.loader, self._execute))
        return spec

    def _execute(self, name: str, module: types.ModuleType, run: Callable[[], None]) -> None:
        outermost = not self._depth
        self._depth += 1
        try:
            with self._logs.repeating_an_import() if outermost else contextlib.nullcontext():
                if name in self.updater.modules or self._origins.get(name, Origin()).mirrored:
                    self.updater.execute(module, run)
                else:
                    run()
                if name in self.libraries:
                    self._unconfigured.append(name)
                    with contextlib.suppress(Exception):  # They may name what is half imported.
                        self.configure(name)
                        self._unconfigured.remove(name)
                if outermost:
                    self.updater.finish()
                    while self._unconfigured:
                        self.configure(self._unconfigured.pop())
        finally:
            self._depth -= 1

    def configure(self, name: str) -> None:
        """Give a library that has just been imported the script's settings and patches."""
        if name in self._settings:
            LIBRARIES[name].apply(sys.modules[name], self._settings[name])
        patches.apply(name, self._patches.get(name, []))


def _where_the_parent_found(name: str, origin: Origin) -> ModuleSpec | None:
    if origin.outline:
        return ModuleSpec(name, cast(Any, _Sourceless(origin)))
    if origin.file and os.path.isfile(origin.file):
        has_known_suffix = origin.file.endswith(tuple(all_suffixes()))
        loader = None if has_known_suffix else SourceFileLoader(name, origin.file)
        return importlib.util.spec_from_file_location(
            name, origin.file, loader=loader, submodule_search_locations=origin.folders
        )
    if not origin.file and origin.folders:  # A namespace package.
        spec = ModuleSpec(name, None)
        spec.submodule_search_locations = origin.folders
        return spec
    return None


def _as_it_was(name: str, origin: Origin) -> ModuleSpec | None:
    """A spec that runs the stored source, if a user's file has changed since the snapshot."""
    span = store.reader().entries.get(("source", name))
    if span is None or origin.file is None:
        return None
    source = bytes(store.reader().map([span])[0]) if span[1] else b""
    with contextlib.suppress(OSError), open(origin.file, "rb") as file:
        if file.read() == source:
            return None

    class Loader(SourceFileLoader):
        def get_code(self, fullname: str) -> types.CodeType:
            return self.source_to_code(source, self.path)

    return importlib.util.spec_from_file_location(
        name,
        origin.file,
        loader=Loader(name, origin.file),
        submodule_search_locations=origin.folders,
    )


class _Watched:
    """A loader that runs its module through `execute`, and leaves no trace of itself there."""

    def __init__(self, loader: Any, execute: Callable[..., None]) -> None:
        self._loader, self._execute = loader, execute

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> types.ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: types.ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._execute(module.__spec__.name, module, lambda: self._loader.exec_module(module))


class _Sourceless(NamedTuple):
    """The loader of a module that has no file: an alias, or one that the script made by hand."""

    origin: Origin

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        if self.origin.alias:
            sys.modules[module.__name__] = importlib.import_module(self.origin.alias)
        elif self.origin.outline:
            script.stand_in(module, module.__name__, self.origin.outline)
