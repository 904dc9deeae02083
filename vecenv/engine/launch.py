"""Starts one worker process, with its channel and its settings."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import sys
from typing import NamedTuple

from vecenv.engine.guardian import Guardian
from vecenv.engine.options import Options
from vecenv.engine.origin import Origin
from vecenv.engine.placement import Placement, with_device
from vecenv.engine.sweep import Leader
from vecenv.shm.channel import ACTIVITY, START, Channel, activity, channel_bytes
from vecenv.shm.mailbox import Mailbox
from vecenv.shm.segment import Segment, naming_the_folder, no_room
from vecenv.system.cpus import BINDING_VARIABLES, allowed_cpus
from vecenv.system.deleted import Semaphore, recreate_if_missing
from vecenv.system.files import ScratchFile, spare_descriptors
from vecenv.system.health import DeadlockDetector
from vecenv.system.limits import spare_memory, spare_processes
from vecenv.system.shared import removables, shared_paths
from vecenv.system.signals import handled_signals
from vecenv.system.spawning import Interpreter, Process
from vecenv.workers import boot
from vecenv.workers.settings import Handles, WorkerSettings

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS", "NUMEXPR_NUM_THREADS", "OPENCV_FOR_THREADS_NUM",
)  # fmt: skip
_DESCRIPTORS_EACH = 5  # Three scratch files, and multiprocessing's two pipes.
_DESCRIPTORS_BESIDES = 20
_BYTES_EACH = 4 << 20  # The least that a fork comes to hold of its own.


def shortage(workers: int) -> str | None:
    """Why this many workers cannot be had, or None. A process that runs out cannot clear up."""
    needed, spare = _DESCRIPTORS_EACH * workers + _DESCRIPTORS_BESIDES, spare_descriptors()
    if needed > spare:
        return (
            f"{workers} workers need {needed} file descriptors, and this process may open only "
            f"{spare} more (`ulimit -n`)"
        )
    if (needed := _BYTES_EACH * workers) > (spare := spare_memory()):
        return f"{workers} workers need at least {needed:,} bytes of memory, and {spare:,} are free"
    if workers > (spare := spare_processes()):
        return f"{workers} workers are needed, and only {spare} more processes are allowed"
    return None


def new_semaphore(value: int = 0) -> Semaphore:
    """A named semaphore. Workers cannot inherit it, since their template was forked earlier."""
    with naming_the_folder():
        return Semaphore(value, ctx=multiprocessing.get_context("spawn"))


class Surroundings(NamedTuple):
    """What every worker takes over from the trainer, as it was when the envs were built."""

    environ: dict[str, str]
    cwd: str
    sys_path: list[str]
    handled_signals: frozenset[int]

    @classmethod
    def now(cls) -> Surroundings:
        return cls(dict(os.environ), os.getcwd(), list(sys.path), handled_signals())


def worker_settings(
    placement: Placement, options: Options, surroundings: Surroundings
) -> list[WorkerSettings]:
    """The settings of each worker in a placement."""
    threads = options.threads or 1
    # With MPI's variables, a worker that imports mpi4py takes itself for a rank and hangs.
    environ = {k: v for k, v in surroundings.environ.items() if not k.startswith(("OMPI_", "PMI_"))}
    # With OpenMP's, all workers would be pinned to the CPU that it has pinned this thread to.
    bound = environ.keys() & BINDING_VARIABLES
    for name in bound:
        del environ[name]
    unpinned = tuple(allowed_cpus()) if bound else None
    environ.update(dict.fromkeys(_THREAD_VARIABLES, str(threads)))
    # This process's own seed cannot be read. A fixed one gives the same order in every run.
    if not environ.get("PYTHONHASHSEED", "").isdecimal():
        environ["PYTHONHASHSEED"] = "0"
    devices = [with_device(environ, device) for device in options.devices or ()] or [environ]
    return [
        WorkerSettings(
            assignment.envs,
            assignment.cpus or unpinned,
            placement.spin,
            threads,
            options.nice,
            devices[index % len(devices)],
            surroundings.cwd,
            surroundings.sys_path,
            surroundings.handled_signals,
            os.getpid(),
        )
        for index, assignment in enumerate(placement.assignments)
    ]


class WorkerProcess:
    """One worker process, with its channel and files. A replacement gets a new one."""

    def __init__(self, marker: str, guardian: Guardian) -> None:
        self.marker = marker
        self.leftovers: list[str] = []
        """The files that the worker's simulators would leave behind if it died."""
        self.process: Process | None = None
        self.leader: Leader | None = None
        self.channel: Channel
        self.deadlock: DeadlockDetector
        self._guardian = guardian
        self._held = contextlib.ExitStack()
        self._semaphores: tuple[Semaphore, ...] = ()

    def start(
        self,
        origin: Origin,
        name: str,
        settings: WorkerSettings,
        shared: tuple[Semaphore, Semaphore | None],
    ) -> None:
        """Make the channel and start the process. `shared` has the semaphores `wake` and `gate`."""
        files = [self._held.enter_context(contextlib.closing(ScratchFile())) for _ in range(3)]
        self._stack = files[2].file
        self._semaphores = go, done = new_semaphore(), new_semaphore()
        on_disk = [file.path for file in files if file.on_disk]
        self._guardian.watch(self.marker, paths=removables(self.marker, go, done) + on_disk)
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
        settings = settings._replace(environ={**settings.environ, self.marker: "1"})
        fresh = Interpreter(settings.environ, files[2].path, origin.snapshot.descriptors)
        process = origin.start(boot.main, (settings, handles), name, fresh)
        assert process.pid is not None
        self.process, self.leader = process, Leader(process.pid)
        self.deadlock = DeadlockDetector(process.pid)
        self._guardian.watch(self.marker, self.leader)

    def has_ended(self) -> bool:
        return self.process is None or self.process.has_ended()

    def is_there(self) -> bool:
        """Whether a signal would reach the worker. Unlike `has_ended`, it detects a reused pid."""
        if self.process and self.leader and self.leader.born and not self.leader.holds_pid():
            self.process.note_lost()
        return not self.has_ended()

    def exit_code(self) -> int | None:
        assert self.process is not None
        return self.process.exit_code()

    def note_leftovers(self, paths: list[str]) -> None:
        self.leftovers += paths
        self._guardian.watch(self.marker, paths=paths)

    def stack(self) -> str:
        """What the worker has written about its stack."""
        self._stack.seek(0)
        return self._stack.read().decode(errors="replace")

    def release(self) -> None:
        """Give up the channel, the files and the pid, once the process has ended."""
        self._held.close()
        recreate_if_missing(shared_paths(*self._semaphores))
        self._semaphores = ()
        vars(self).pop("channel", None)
        self._guardian.forget(self.marker)
        if self.process is not None:
            self.process.reap()
