"""The worker processes of one engine: starting, watching, replacing and ending them."""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from multiprocessing.process import BaseProcess
from time import monotonic
from typing import Any

from vecenv.engine import launch, reports
from vecenv.engine.guardian import Guardian
from vecenv.engine.link import Command, Link
from vecenv.engine.options import Options
from vecenv.engine.placement import Assignment, Placement, Site, place
from vecenv.engine.sweep import Sweep, remove
from vecenv.errors import WorkerLost
from vecenv.shm import channel as ch
from vecenv.shm.messages import Recipe
from vecenv.shm.segment import Segment
from vecenv.system.cpus import read_topology
from vecenv.system.signals import deferred_interrupts

_ASK_SECONDS = 3.0
_TERMINATE_SECONDS = 1.0
_BREAK_IN_SECONDS = 0.25  # A hung worker that has not begun to close by then is in native code.

_Linked = list[tuple[Link, launch.WorkerProcess]]


class Processes:
    """Nothing exists until `start`, and `close` clears up however far that got.

    `env_fns` are needed only where `method` is "fork".
    """

    def __init__(
        self,
        site: Site,
        options: Options,
        recipe: Recipe,
        method: str,
        env_fns: Sequence[Callable] = (),
    ) -> None:
        self.site, self.recipe, self.method = site, recipe, method
        shares, self.spin = place(
            read_topology(), len(site.envs), options.num_workers, options.affinity
        )
        shares = [Assignment(site.envs[envs.start : envs.stop], cpus) for envs, cpus in shares]
        self.links = [Link(index, *share) for index, share in enumerate(shares)]
        self.log_dir: str | None = None
        self._settings = launch.worker_settings(Placement(shares, self.spin), options)
        self._env_fns, self._options = env_fns, options
        self._context = multiprocessing.get_context(method)
        self._marker = launch.new_name()
        self._workers: dict[int, launch.WorkerProcess] = {}
        self._watched: dict[int, tuple[tuple[int, ...], float]] = {}
        self._held = contextlib.ExitStack()
        self._wake: Any = None
        self._gate: Any = None
        self._closed = False

    @property
    def processes(self) -> list[BaseProcess]:
        return [worker.process for worker in self._workers.values() if worker.process]

    def start(self) -> None:
        options = self._options
        launch.require_descriptors(len(self.links))
        self._guardian = Guardian()
        self._held.callback(self._guardian.dismiss)
        self._wake = self._context.Semaphore(0)
        if options.max_concurrency and options.max_concurrency < len(self.links):
            self._gate = self._context.Semaphore(options.max_concurrency)
        self.take_wake: Callable[..., bool] = self._wake.acquire
        self._guardian.watch(self._marker, paths=launch.shared_paths(self._wake, self._gate))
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
        name, shared = f"vecenv-worker-{link.index}", (self._wake, self._gate)
        worker.start(self._context, name, self._settings[link.index], shared, inherited)
        assert worker.leader is not None
        link.connect(worker.channel, worker.leader.pid)
        self._watched.pop(link.index, None)

    def new_segment(self, size: int) -> Segment:
        name = launch.new_name()
        self._guardian.watch(self._marker, paths=launch.shared_paths(name))
        segment = Segment(name, size, create=True)
        self._held.callback(segment.unlink)
        return segment

    def wake(self) -> None:
        """From any thread: end a wait in `take_wake`."""
        if (wake := self._wake) is not None:
            wake.release()

    def note_leftovers(self, link: Link, paths: list[str]) -> None:
        self._workers[link.index].note_leftovers(paths)

    def inspect(self, link: Link) -> WorkerLost | None:
        """The error, if this worker is dead or has spent too long on one piece of work."""
        worker, words = self._workers[link.index], link.words
        if worker.has_ended():
            return reports.crash(link, worker, self.site)
        progress = (words[ch.SERVED], words[ch.REPLIED], words[ch.ACTIVITY])
        operation, _ = ch.read_activity(progress[2])
        now = monotonic()
        # Timed from when the parent first saw it, so the worker's step needs no clock.
        seen, since = self._watched.get(link.index, ((), now))
        if progress[0] == words[ch.SENT]:
            self._watched.pop(link.index, None)
            return None
        # A call or a turn at the gate may take any time, as long as the worker is running.
        untimed = operation in (ch.CALL, ch.QUEUED)
        if seen != progress or (untimed and not (worker.leader and worker.leader.is_stopped())):
            self._watched[link.index] = progress, now
            return None
        if operation == ch.IDLE:  # An exception may have come between a command and its wake-up.
            link.channel.post_go()
        starting = operation in (ch.START, ch.BUILD, ch.ATTACH)
        option = "start_timeout" if starting else "step_timeout"
        limit = getattr(self._options, option)
        if limit is None or now - since < limit:
            return None
        return reports.timeout(link, worker, self.site, option, limit, progress[2])

    def kill(self, link: Link) -> None:
        """End a worker and its descendants. Its replies can still be read until `release`."""
        worker = self._workers[link.index]
        sweep = self._sweep([worker])
        if not worker.has_ended():  # It hangs. Its other envs may yet be closed.
            sweep.resume()
            _end([(link, worker)], _BREAK_IN_SECONDS, _TERMINATE_SECONDS, terminate=True)
        sweep.finish(worker.leftovers)
        if link.words[ch.HOLDS_GATE]:
            link.words[ch.HOLDS_GATE] = 0
            self._gate.release()

    def release(self, link: Link) -> None:
        worker = self._workers[link.index]
        remove(worker.leftovers)  # Its last replies may have named more.
        worker.release()

    def _sweep(self, workers: list[launch.WorkerProcess]) -> Sweep:
        return Sweep({worker.marker: worker.leader for worker in workers}, self._guardian.born)

    def close(self, timeout: float | None = None) -> None:
        """Ask the workers to close their envs, then terminate them, then kill what is left."""
        workers = list(self._workers.values())
        if self._closed or not workers:
            self._held.close()
            return
        sweep = self._sweep(workers)
        try:
            sweep.resume()
            pairs = zip(self.links, workers, strict=False)
            live = [(link, worker) for link, worker in pairs if not worker.has_ended()]
            if timeout is None:
                _end(live, _ASK_SECONDS, _ASK_SECONDS, terminate=False)
            elif timeout:
                _end(live, timeout, 0.0, terminate=False)
            per_env = _TERMINATE_SECONDS if timeout is None else 0.0
            _end(live, _TERMINATE_SECONDS, per_env, terminate=True)
        finally:
            with deferred_interrupts(), self._held:
                self._closed = True
                sweep.finish(path for worker in workers for path in worker.leftovers)
                for worker in workers:
                    worker.release()
                self._wake = self._gate = None


def _end(workers: _Linked, seconds: float, per_env: float, *, terminate: bool) -> None:
    """Ask or terminate the workers, and wait for them to exit.

    Each has `seconds`, and `per_env` from whenever it goes on to close another env.
    """
    deadlines = {link: monotonic() + seconds for link, _ in workers}
    notes = {link: link.words[ch.ACTIVITY] for link, _ in workers}
    for link, worker in workers:
        if not terminate:
            link.post(Command(ch.CLOSE))
        elif worker.process is not None and not worker.has_ended():
            worker.process.terminate()
    while running := [(link, worker) for link, worker in workers if not worker.has_ended()]:
        now = monotonic()
        for link, _ in running:
            before, notes[link] = notes[link], link.words[ch.ACTIVITY]
            if notes[link] != before and ch.read_activity(notes[link])[0] == ch.CLOSE:
                deadlines[link] = max(deadlines[link], now + per_env)
        if all(now >= deadlines[link] for link, _ in running):
            return
        sentinels = [worker.process.sentinel for _, worker in running if worker.process]
        multiprocessing.connection.wait(sentinels, 0.02)
