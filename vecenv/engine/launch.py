"""Starts worker processes, clean and without running the user's script again."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import secrets
import sys
import threading
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.process import BaseProcess
from typing import Any

from vecenv.engine.guardian import Guardian
from vecenv.engine.options import Options
from vecenv.engine.placement import Placement, device_variables
from vecenv.engine.sweep import MARKER_PREFIX, Leader
from vecenv.errors import VecEnvError
from vecenv.pickling import dumps
from vecenv.shm.channel import ACTIVITY, START, Channel, activity, channel_bytes
from vecenv.shm.mailbox import Mailbox
from vecenv.shm.messages import Recipe
from vecenv.shm.segment import Segment, no_room
from vecenv.system.files import SHM_DIR, ScratchFile, spare_descriptors
from vecenv.system.processes import has_vanished
from vecenv.system.signals import block_interrupts
from vecenv.workers import boot, registry
from vecenv.workers.settings import Handles, WorkerSettings

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS", "NUMEXPR_NUM_THREADS", "OPENCV_FOR_THREADS_NUM",
)  # fmt: skip
_DESCRIPTORS_EACH = 5  # Three scratch files, and multiprocessing's two pipes.
_DESCRIPTORS_BESIDES = 16
_starting = threading.Lock()


def require_descriptors(workers: int) -> None:
    """Refuse beforehand: a process that has run out of descriptors cannot even clear up."""
    needed, spare = _DESCRIPTORS_EACH * workers + _DESCRIPTORS_BESIDES, spare_descriptors()
    if needed > spare:
        raise VecEnvError(
            f"{workers} workers need {needed} file descriptors, and this process may open only "
            f"{spare} more. Raise `ulimit -n`, or lower num_workers."
        )


def new_name() -> str:
    return MARKER_PREFIX + secrets.token_hex(8)


def shared_paths(*things: Any) -> list[str]:
    """The files behind segments, given by name, and semaphores."""
    paths = []
    for thing in things if SHM_DIR else ():
        if isinstance(thing, str):
            paths.append(f"{SHM_DIR}/{thing}")
        elif name := getattr(getattr(thing, "_semlock", None), "name", None):
            paths.append(f"{SHM_DIR}/sem.{name.lstrip('/')}")
    return paths


def pack(env_fns: Sequence[Callable], options: Options) -> tuple[Recipe, str]:
    """Pickle the factories and choose the start method, which is fork if one cannot be pickled."""
    if options.context == "fork" and options.record_dir is None:
        return Recipe({}, {}), "fork"
    pickled: dict[int, bytes] = {}
    for env, env_fn in enumerate(env_fns):
        try:
            if id(env_fn) not in pickled:
                pickled[id(env_fn)] = dumps(env_fn)
        except Exception as error:
            problem = f"The factory of env {env} cannot be pickled ({error})"
            if options.record_dir is not None:
                raise ValueError(f"{problem}, and record_dir= has to store it.") from error
            if options.context or "fork" not in multiprocessing.get_all_start_methods():
                raise ValueError(
                    f'{problem}. Create that object inside the factory, or pass context="fork".'
                ) from error
            warnings.warn(
                f"{problem}, so the workers are forked and inherit this process's CUDA, OpenGL and "
                'thread state. Create that object inside the factory, or pass context="fork".',
                stacklevel=2,
            )
            return Recipe({}, {}), "fork"
    factories = {env: pickled[id(env_fn)] for env, env_fn in enumerate(env_fns)}
    return Recipe(factories, registry.snapshot()), options.context or "spawn"


def worker_settings(placement: Placement, options: Options) -> list[WorkerSettings]:
    threads = options.threads or 1
    # With MPI's variables, a worker that imports mpi4py takes itself for a rank and hangs.
    environ = {k: v for k, v in os.environ.items() if not k.startswith(("OMPI_", "PMI_"))}
    environ.update(dict.fromkeys(_THREAD_VARIABLES, str(threads)))
    devices = device_variables(options.devices, environ) if options.devices else [{}]
    return [
        WorkerSettings(
            assignment.envs,
            assignment.cpus,
            placement.spin,
            threads,
            options.nice,
            {**environ, **devices[index % len(devices)]},
            os.getcwd(),
            list(sys.path),
        )
        for index, assignment in enumerate(placement.assignments)
    ]


class WorkerProcess:
    """One process and all that the parent holds for it. A replacement gets a new one of each."""

    def __init__(self, guardian: Guardian) -> None:
        self.marker = new_name()
        self.leftovers: list[str] = []
        self.process: BaseProcess | None = None
        self.leader: Leader | None = None
        self.channel: Channel
        self._guardian = guardian
        self._held = contextlib.ExitStack()
        self._semaphores: tuple[Any, ...] = ()

    def start(
        self,
        context: Any,
        name: str,
        settings: WorkerSettings,
        shared: tuple[Any, Any],
        inherited: Sequence[Callable] | None,
    ) -> None:
        files = [self._held.enter_context(contextlib.closing(ScratchFile())) for _ in range(3)]
        self._stack = files[2].file
        self._semaphores = go, done = context.Semaphore(0), context.Semaphore(0)
        on_disk = [file.path for file in files if file.on_disk]
        self._guardian.watch(self.marker, paths=shared_paths(self.marker, go, done) + on_disk)
        size = channel_bytes(len(settings.envs))
        segment = Segment(self.marker, size, create=True)
        self._held.callback(segment.unlink)
        try:
            segment.reserve(0, size)
        except OSError as error:
            raise no_room(size) from error
        mailboxes = (Mailbox(files[0].file), Mailbox(files[1].file))
        self.channel = Channel(segment, len(settings.envs), (go, done), mailboxes)
        self.channel.words[ACTIVITY] = activity(START)
        handles = Handles(self.marker, go, done, *shared, *(file.path for file in files))
        # Never daemonic, or an env could not start processes. The guardian ends it instead.
        process = context.Process(
            target=boot.main, name=name, args=(settings, handles, inherited), daemon=False
        )
        with _clean_start(hide_main=inherited is None):
            process.start()
        self.process, self.leader = process, Leader(process.pid)
        self._guardian.watch(self.marker, process.pid)

    def has_ended(self) -> bool:
        if self.process is None or self.leader is None or self.process.exitcode is not None:
            return True
        # There is never an exit code if the caller ignores SIGCHLD, or reaps children itself.
        return has_vanished(self.leader.pid)

    def exit_code(self) -> int | None:
        """That of a process that has ended. A fork server takes a moment to pass it on."""
        assert self.process is not None
        if self.process.exitcode is None:
            self.process.join(0.2)
        return self.process.exitcode

    def note_leftovers(self, paths: list[str]) -> None:
        self.leftovers += paths
        self._guardian.watch(self.marker, paths=paths)

    def stack(self) -> str:
        """What the worker has written about its stack."""
        self._stack.seek(0)
        return self._stack.read().decode(errors="replace")

    def release(self) -> None:
        """Give everything up, once the process has ended."""
        self._held.close()
        self._semaphores = ()
        self._guardian.forget(self.marker)
        if self.process is not None:
            self.process.join(0.5)
            # Process.close() would make the objects in `envs.processes` unusable. This is the part
            # of it that closes their pipes.
            finalizer = getattr(getattr(self.process, "_popen", None), "finalizer", None)
            if finalizer and self.has_ended():
                finalizer()


@contextlib.contextmanager
def _clean_start(hide_main: bool) -> Iterator[None]:
    """multiprocessing runs `__main__` again in a fresh interpreter, unless that looks empty."""
    this = multiprocessing.current_process()
    with _starting:
        main, daemonic = sys.modules["__main__"], this.daemon
        try:
            if hide_main:
                sys.modules["__main__"] = types.ModuleType("__main__")
            this.daemon = False  # A daemonic process may have no children.
            block_interrupts(True)
            yield
        finally:
            sys.modules["__main__"], this.daemon = main, daemonic
            block_interrupts(False)


def _unlock_in_child() -> None:
    global _starting
    _starting = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_in_child)
