"""The worker processes of one engine: starting, watching, replacing and ending them."""

from __future__ import annotations

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from multiprocessing.process import BaseProcess
from time import monotonic

from vecenv import system
from vecenv.errors import WorkerLost
from vecenv.options import Options
from vecenv.shm import channel as ch
from vecenv.shm.segment import Segment
from vecenv.workers import launch, reports
from vecenv.workers.guardian import Guardian
from vecenv.workers.link import Command, Link
from vecenv.workers.placement import place
from vecenv.workers.sweep import Sweep
from vecenv.workers.topology import read_topology

_ASK_SECONDS = 3.0
_TERMINATE_SECONDS = 1.0


class Crew:
    """Nothing exists until `start`, and `close` clears up however far that got."""

    local = False

    def __init__(self, env_fns: Sequence[Callable], options: Options) -> None:
        placement = place(read_topology(), len(env_fns), options.num_workers, options.affinity)
        self.spin = placement.spin
        self.links = [Link(index, seat.envs) for index, seat in enumerate(placement.seats)]
        self.settings = launch.worker_settings(placement, options)
        self.recipe, self.method = launch.pack(env_fns, options)
        self.names: dict[int, str] = {}
        self.log_dir: str | None = None
        self._env_fns, self._options = env_fns, options
        self._context = multiprocessing.get_context(self.method)
        self._marker = launch.new_name()
        self._workers: dict[int, launch.WorkerProcess] = {}
        self._watched: dict[int, tuple[tuple[int, ...], float]] = {}
        self._held = contextlib.ExitStack()

    def start(self) -> None:
        options = self._options
        self._guardian = Guardian()
        self._held.callback(self._guardian.dismiss)
        wake, gate = self._context.Semaphore(0), None
        if options.max_concurrency and options.max_concurrency < len(self.links):
            gate = self._context.Semaphore(options.max_concurrency)
        self._shared: tuple = (wake, gate)
        self.take_wake: Callable[..., bool] = wake.acquire
        self._guardian.watch(self._marker, paths=launch.shared_paths(wake, gate))
        if options.record_dir is not None:
            os.makedirs(options.record_dir, exist_ok=True)
            self.log_dir = tempfile.mkdtemp(prefix=".live-", dir=options.record_dir)
            self._held.callback(shutil.rmtree, self.log_dir, ignore_errors=True)
            self._guardian.watch(self._marker, paths=[self.log_dir])
        for link in self.links:
            self.start_worker(link)

    def start_worker(self, link: Link) -> None:
        worker = self._workers[link.index] = launch.WorkerProcess(self._guardian)
        forked = self.method == "fork"
        inherited = self._env_fns[link.envs.start : link.envs.stop] if forked else None
        name = f"vecenv-worker-{link.index}"
        worker.start(self._context, name, self.settings[link.index], self._shared, inherited)
        link.connect(worker.channel)
        self._watched.pop(link.index, None)

    def new_segment(self, size: int) -> Segment:
        name = launch.new_name()
        self._guardian.watch(self._marker, paths=launch.shared_paths(name))
        segment = Segment(name, size, create=True)
        self._held.callback(segment.unlink)
        return segment

    def process(self, link: Link) -> BaseProcess | None:
        return self._workers[link.index].process

    def cpus(self, link: Link) -> tuple[int, ...] | None:
        return self.settings[link.index].cpus

    def note_leftovers(self, link: Link, paths: list[str]) -> None:
        self._workers[link.index].note_leftovers(paths)

    def inspect(self, link: Link) -> WorkerLost | None:
        """The error, if this worker is dead or has spent too long on one piece of work."""
        worker, words = self._workers[link.index], link.words
        assert worker.process is not None
        if worker.process.exitcode is not None:
            return reports.crash(link, worker, self.names)
        progress = (words[ch.SERVED], words[ch.REPLIED], words[ch.ACTIVITY])
        operation, _ = ch.read_activity(progress[2])
        now = monotonic()
        # Timed from when the parent first saw it, so the worker's step needs no clock.
        seen, since = self._watched.get(link.index, ((), now))
        if progress[0] == words[ch.SENT] or operation == ch.QUEUED:
            self._watched.pop(link.index, None)
            return None
        if seen != progress:
            self._watched[link.index] = progress, now
            return None
        if operation == ch.IDLE:  # Ctrl-C may have come between a command and its wake-up.
            link.channel.post_go()
        starting = operation in (ch.START, ch.BUILD, ch.ATTACH)
        option = "start_timeout" if starting else "step_timeout"
        limit = None if operation == ch.CALL else getattr(self._options, option)
        if limit is None or now - since < limit:
            return None
        return reports.timeout(link, worker, self.names, option, limit)

    def kill(self, link: Link) -> None:
        """End a worker and its descendants. Its replies can still be read until `release`."""
        worker = self._workers[link.index]
        self._sweep([worker]).finish(worker.leftovers)
        if link.words[ch.HOLDS_GATE]:
            link.words[ch.HOLDS_GATE] = 0
            self._shared[1].release()

    def release(self, link: Link) -> None:
        worker = self._workers[link.index]
        self._sweep([]).finish(worker.leftovers)  # Its last replies may have named more.
        worker.release()

    def _sweep(self, workers: list[launch.WorkerProcess]) -> Sweep:
        pids = {w.marker: w.process.pid if w.process else None for w in workers}
        return Sweep(pids, self._guardian.born)

    def close(self, timeout: float | None = None) -> None:
        """Ask the workers to close their envs, then terminate them, then kill what is left."""
        workers = list(self._workers.values())
        if not workers:
            self._held.close()
            return
        sweep = self._sweep(workers)
        try:
            sweep.look()
            live = [(link, p) for link in self.links if link.index in self._workers
                    and (p := self.process(link)) and p.exitcode is None]  # fmt: skip
            if timeout != 0:
                for link, _ in live:
                    link.post(Command(ch.CLOSE))
                _await_exit(live, _ASK_SECONDS if timeout is None else timeout, timeout is None)
            for _, process in live:
                if process.exitcode is None:
                    process.terminate()
            _await_exit(live, _TERMINATE_SECONDS, timeout is None)
        finally:
            with system.deferred_interrupts(), self._held:
                sweep.finish(path for worker in workers for path in worker.leftovers)
                for worker in workers:
                    worker.release()
                self._shared = ()


def _await_exit(workers: list[tuple[Link, BaseProcess]], seconds: float, per_env: bool) -> None:
    """Wait for `seconds`; with `per_env`, afresh whenever a worker goes on to close another env."""
    deadline = monotonic() + seconds
    closing: set[int] = set()
    while running := [(link, process) for link, process in workers if process.exitcode is None]:
        notes = {link.words[ch.ACTIVITY] for link, _ in running}
        notes = {note for note in notes if ch.read_activity(note)[0] == ch.CLOSE}
        if per_env and not notes <= closing:
            closing |= notes
            deadline = monotonic() + seconds
        if monotonic() >= deadline:
            return
        multiprocessing.connection.wait([process.sentinel for _, process in running], 0.02)
