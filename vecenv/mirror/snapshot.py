"""Takes the snapshot: all that envs may need of the script, as it is when they are built."""

import contextlib
import dataclasses
import math
import multiprocessing.util
import numbers
import os
import re
import signal
import sys
from collections.abc import Callable, Sequence

import gymnasium
import numpy as np

from vecenv.introspection import env_classes, namespace, package_of
from vecenv.mirror import libraries, logs, modules, patches
from vecenv.mirror.arrival import Program
from vecenv.mirror.catalogue import Catalogue
from vecenv.mirror.digests import UNKNOWN, Digester
from vecenv.mirror.fetching import NOT_RECORDED, Path
from vecenv.mirror.objects import Packer
from vecenv.mirror.reach import Reach
from vecenv.mirror.sharing import Sharing
from vecenv.mirror.store import Recipe, Store

_DIGEST_LIMIT = 16 << 20  # For a value that no env's code names.
_CREDENTIAL = re.compile("KEY|TOKEN|SECRET|PASSW|CREDENTIAL|AUTH", re.IGNORECASE)


class Unpicklable(Exception):
    """A factory cannot be pickled. The message names the env and the reason."""


@dataclasses.dataclass
class Snapshot:
    """The script as it was at one moment. Close it once no worker can start or fail any more.

    The default is an empty snapshot, which is all that forks need if nothing is recorded.
    """

    recipe: Recipe = dataclasses.field(default_factory=lambda: Recipe({}, {}))
    descriptors: Sequence[int] = ()
    """The descriptors that each fresh worker must inherit."""
    paths_on_disk: Sequence[str] = ()
    """The files to remove if this process is killed."""
    close: Callable[[], object] = lambda: None


def take_snapshot(
    env_fns: Sequence[Callable], *, fresh: bool, recorded: bool, remote: bool = False
) -> Snapshot:
    """Write the factories, and all that they need of the script, to a new store.

    Args:
        env_fns: The factories.
        fresh: Whether fresh workers are to build envs from the snapshot.
        recorded: Whether recordings are to be made from the snapshot.
        remote: Whether the recipe is for another machine. It then holds the whole store.

    Raises:
        Unpicklable: A factory cannot be pickled.
    """
    with contextlib.ExitStack() as held:
        store = held.enter_context(contextlib.closing(Store()))
        sharing = held.enter_context(contextlib.closing(Sharing(store, remote)))
        writer, recipe = _Writer(env_fns, store, sharing, remote), Recipe({}, {})
        if recorded:
            store.end_recorded_part(writer.write(for_a_recording=True))
        if fresh:
            recipe = writer.write(for_a_recording=False)
        recipe = recipe._replace(store=store.contents() if remote else store.address)
        snapshot = Snapshot(recipe, sharing.descriptors, store.paths_on_disk)
        # For envs that are never closed. At exit it runs after their workers have ended.
        snapshot.close = multiprocessing.util.Finalize(snapshot, held.pop_all().close, (), None, 0)
    return snapshot


def pack_for_nodes(env_fns: Sequence[Callable], *, recorded: bool) -> Recipe:
    """A recipe that holds its whole store, and so can be sent to other machines."""
    try:
        snapshot = take_snapshot(env_fns, fresh=True, recorded=recorded, remote=True)
    except Unpicklable as problem:
        raise ValueError(
            f"{problem}, so it cannot reach its node. Create that object inside the factory."
        ) from problem.__cause__
    snapshot.close()
    return snapshot.recipe


def unpack_on_a_node(recipe: Recipe) -> Snapshot:
    """The snapshot in a recipe from `pack_for_nodes`, with its store in a file on this machine."""
    assert isinstance(recipe.store, bytes)
    store = Store(recipe.store)
    return Snapshot(recipe._replace(store=store.address), (), store.paths_on_disk, store.close)


class _Writer:
    """Writes a snapshot's entries.

    A recording gets only what the envs' code names. Workers also get any other value that is small
    and plain.
    """

    def __init__(
        self, env_fns: Sequence[Callable], store: Store, sharing: Sharing, remote: bool
    ) -> None:
        self._env_fns, self._store, self._sharing = env_fns, store, sharing
        self._catalogue = catalogue = Catalogue()
        self._mentions = patches.Mentions.of(catalogue)
        self._patches = patches.find(catalogue, self._mentions.libraries)
        self._patched = {
            (name, *patch.path): _follow(sys.modules[name], patch.path)
            for name, found in self._patches.items()
            for patch in found
        }
        self._specs = gymnasium.registry.copy()
        self._reach = Reach(catalogue)
        # Ids may be computed, so every id of the user's counts as named.
        specs = [spec for spec in self._specs.values() if self._is_users(spec.entry_point)]
        self._reach.add(*env_fns, *specs, *self._patched.values())
        if "import_module" in self._reach.names:  # Modules' names may be computed too.
            classes = env_classes(with_wrappers=False)
            self._reach.add(*(cls for cls in classes if cls.__module__ in catalogue.users))
        self._packer = Packer(store, sharing, catalogue, self._reach, remote)
        self._digest = Digester(set(catalogue.mirrored))
        self._recording = False

    def _is_users(self, entry_point: object) -> bool:
        """Whether an entry point may be the user's: it is not the name of one in a library."""
        if not isinstance(entry_point, str):
            return True
        package = package_of(entry_point.partition(":")[0])
        return package in self._catalogue.users or package not in sys.modules

    def write(self, for_a_recording: bool) -> Recipe:
        """Write the entries for recordings, or else for workers, and return their recipe."""
        self._recording = self._sharing.for_a_recording = for_a_recording
        catalogue, packer = self._catalogue, self._packer
        settings = libraries.read(self._setting, self._is_wanted)
        factories = self._factories()
        if not for_a_recording:
            self._write_timer_handlers()
        for place, value in self._patched.items():
            self._store.publish(("value", *place), packer.value(value, place))
        for name in catalogue.outlines:
            self._write_script(name)
        for name in {*catalogue.mirrored, *filter(_has_constants, self._mentions.libraries)}:
            if self._is_wanted(package_of(name)):
                self._write_module(name)
        if not (for_a_recording or packer.remote):
            self._write_sources()
        # A replay writes to none of the run's logs, whose handlers may hold passwords.
        log_settings = logs.read(packer.value, with_loggers=not for_a_recording)
        variables = [name for name in self._reach.variables if not _CREDENTIAL.search(name)]
        environ = tuple((name, os.environ[name]) for name in variables if for_a_recording)
        script = catalogue.outlines["__main__"]
        program = Program(script, catalogue.origins, log_settings, settings, self._patches, environ)
        self._store.publish(("program",), program)
        return Recipe(factories, {key: packer.value(spec) for key, spec in self._specs.items()})

    def _is_wanted(self, package: str) -> bool:
        return not self._recording or package in self._reach.packages

    def _setting(self, value: object) -> bytes | str:
        """The pickle of a library's setting, or the reason why it is left out."""
        if isinstance(value, libraries.Named):
            if self._recording and value.name not in self._reach.names:
                return NOT_RECORDED
            value = value.value
        self._reach.add(value)
        return self._packer.value(value)

    def _factories(self) -> dict[int, bytes]:
        pickled: dict[int, bytes] = {}
        for env, env_fn in enumerate(self._env_fns):
            try:
                if id(env_fn) not in pickled:
                    pickled[id(env_fn)] = self._packer.factory(env_fn)
            except Exception as error:
                problem = f"The factory of env {env} cannot be pickled ({error})"
                raise Unpicklable(problem) from error
        return {env: pickled[id(env_fn)] for env, env_fn in enumerate(self._env_fns)}

    def _write_timer_handlers(self) -> None:
        """Store the script's handlers for timer signals, on which an env may rely."""
        for name in vars(signal).keys() & {"SIGALRM", "SIGVTALRM", "SIGPROF"}:
            if callable(handler := signal.getsignal(signal.Signals[name])):
                is_named = "signal" in self._reach.packages
                pickled = self._setting(handler) if is_named else "their code names no timer"
                self._store.publish(("value", "signal", f"handler of {name}"), pickled)

    def _write_script(self, module: str) -> None:
        """Store the globals of the script, or of another module that a worker cannot import."""
        found = namespace(sys.modules[module]).copy()
        for name in self._catalogue.outlines[module].names & found.keys():
            value = found[name]
            named = self._reach.is_attribute(module, name) or (
                issubclass(type(value), type) and self._reach.has(value)
            )
            if named or not self._recording:
                self._store.publish(("value", module, name), self._packer.value(value, (), named))

    def _write_sources(self) -> None:
        """Store the user's source files, which may be edited before a replacement starts."""
        for name, origin in self._catalogue.origins.items():
            if name in self._catalogue.users and origin.file and origin.file.endswith(".py"):
                with contextlib.suppress(OSError), open(origin.file, "rb") as file:
                    self._store.publish(("source", name), self._store.append(file.read()))

    def _write_module(self, name: str) -> None:
        """Store a module's values, and digests by which a worker tells which of them it lacks."""
        module, summary = sys.modules.get(name), modules.Summary()
        is_users, is_mirrored = name in self._catalogue.users, name in self._catalogue.mirrored
        for path, value in modules.values(module).items():
            if not (is_mirrored or self._mentions.is_constant(path, value)):
                continue
            if modules.is_as_defined(module, path, value):
                continue
            named = self._is_named(name, path)
            # A library's numbers matter to code of that library which was not followed.
            if self._recording and not named and (is_users or not _is_numeric(value)):
                continue
            before = self._packer.redactions
            pickled = self._packer.value(value, (name, *path), named)
            if self._packer.redactions > before:
                digest = UNKNOWN  # Or a secret could be guessed from it.
            else:
                digest = self._digest(value, math.inf if named else _DIGEST_LIMIT)
            if isinstance(pickled, str) and not is_mirrored:
                continue
            home = self._catalogue.home(value)
            summary[path] = digest, None if home == (name, *path) else home
            is_spare = not named and home is not None
            self._store.publish(("small" if is_spare else "value", name, *path), pickled)
        if summary:
            self._store.publish(("module", name), summary)

    def _is_named(self, module: str, path: Path) -> bool:
        """Whether the envs' code names a global, or the member of a class or function."""
        owner = namespace(sys.modules[module]).get(path[0])
        if not self._reach.has_global(module, path[0], owner):
            return False
        hidden = self._reach.unnamed_attributes(owner) if path[1:] else []
        repeats_defaults = path[1:2] == ("__init__",) and len(path) > 2  # As a dataclass's does.
        return not (hidden and (path[1] in hidden or repeats_defaults))


def _is_numeric(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(isinstance(item, numbers.Number) for item in value)
    return isinstance(value, numbers.Number | np.ndarray)


def _follow(owner: object, path: Path) -> object:
    for name in path:
        owner = vars(owner)[name]
    return owner


def _has_constants(module: str) -> bool:
    """Whether to copy a library's constants. Python's, NumPy's and torch's describe the machine."""
    return package_of(module) not in (*sys.stdlib_module_names, "numpy", "torch")
