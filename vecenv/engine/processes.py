"""The worker processes of one engine: starting, watching, replacing and ending them."""

import contextlib
import math
import os
import shutil
import warnings
from collections.abc import Mapping
from multiprocessing.process import BaseProcess

from vecenv.engine import launch, reports
from vecenv.engine.closing import end_in_good_order, end_stuck
from vecenv.engine.guardian import Guardian
from vecenv.engine.link import Link
from vecenv.engine.options import Options
from vecenv.engine.origin import Origin
from vecenv.engine.placement import Assignment, Placement, Site, place
from vecenv.engine.process_link import Broadcast, ProcessLink
from vecenv.engine.sweep import Leader, Sweep, new_marker, remove
from vecenv.errors import Deadlock, StepTimeout, VecEnvError, WorkerLost
from vecenv.monitor.diagnosis import name_envs
from vecenv.monitor.stalls import callers_level
from vecenv.shm import channel as ch
from vecenv.shm.gate import Gatekeeper
from vecenv.shm.rollouts import RolloutFile
from vecenv.shm.segment import Segment
from vecenv.shm.waiting import Waiter
from vecenv.storage import log
from vecenv.system.clock import running_time
from vecenv.system.cpus import read_topology
from vecenv.system.deleted import Semaphore, recreate_if_missing
from vecenv.system.files import ScratchFile
from vecenv.system.processes import own_session
from vecenv.system.semaphores import tokens_of
from vecenv.system.shared import removables, shared_paths
from vecenv.system.signals import deferred_interrupts
from vecenv.system.spawning import start_resource_tracker

_SHORT_TIMEOUT = 5.0  # A deadlock is reported at once, unless a timeout will do so this soon.


class Processes:
    """The workers of one engine on this machine, with their links and shared files.

    No process or file exists until `start`, and `close` clears up however far `start` got.
    """

    def __init__(
        self, site: Site, options: Options, origin: Origin, surroundings: launch.Surroundings
    ) -> None:
        self.site, self.origin, self.recipe = site, origin, origin.snapshot.recipe
        shares, spin = place(read_topology(), len(site.envs), options.num_workers, options.affinity)
        shares = [Assignment(site.envs[envs.start : envs.stop], cpus) for envs, cpus in shares]
        self.waiter = Waiter(spin)
        self.broadcast = Broadcast(self.waiter)
        self.links = [ProcessLink(k, *share, self.broadcast) for k, share in enumerate(shares)]
        self.log_dir: str | None = None
        self._settings = launch.worker_settings(Placement(shares, spin), options, surroundings)
        self._options = options
        self._marker, self._session = new_marker(), own_session()
        self._workers: dict[int, launch.WorkerProcess] = {}
        self._watched: dict[int, tuple[tuple[int, ...], float]] = {}
        """Each busy worker's latest `progress`, and when the parent first saw it."""
        self._steps_seen: dict[int, int] = {}
        self._held = contextlib.ExitStack()
        self._rollout_files: dict[int, RolloutFile] = {}
        self._wake: Semaphore | None = None
        self._gate: Semaphore | None = None
        self.gatekeeper: Gatekeeper | None = None
        self._closed = False

    @property
    def processes(self) -> list[BaseProcess]:
        return [worker.process for worker in self._workers.values() if worker.process]

    def start(self) -> None:
        options = self._options
        if shortage := launch.shortage(len(self.links)):
            raise VecEnvError(f"{shortage}. Raise that limit, or lower num_workers.")
        self._guardian = Guardian(self._session if options.keep_daemons else None)
        self._held.callback(self._guardian.dismiss)
        self._guardian.watch(self._marker, paths=self.origin.snapshot.paths_on_disk)
        start_resource_tracker()
        self._wake = launch.new_semaphore()
        if options.max_concurrency and options.max_concurrency < len(self.links):
            self._gate = launch.new_semaphore(options.max_concurrency)
            self.gatekeeper = Gatekeeper(self._gate, options.max_concurrency)
        self.wakes = tokens_of(self._wake)
        self._guardian.watch(self._marker, paths=removables(self._wake, self._gate))
        self._keep_reachable(self._wake, self._gate)
        if options.record_dir is not None or options.checkpoints:
            is_first_start = not self.links[0].restarts
            self.log_dir = log.new_folder(options.record_dir, required=is_first_start)
            self._held.callback(shutil.rmtree, self.log_dir, ignore_errors=True)
            self._guardian.watch(self._marker, paths=[self.log_dir])
        for link in self.links:
            self.start_worker(link)

    def start_worker(self, link: ProcessLink) -> None:
        worker = launch.WorkerProcess(new_marker(self._marker), self._guardian)
        self._workers[link.index] = worker
        assert self._wake is not None
        name, shared = f"vecenv-worker-{link.index}", (self._wake, self._gate)
        try:
            worker.start(self.origin, name, self._settings[link.index], shared)
        except BlockingIOError as error:
            raise VecEnvError(
                f"The system allows no process for worker {link.index} of {len(self.links)}. Raise "
                "`ulimit -u`, or lower num_workers."
            ) from error
        assert worker.leader is not None
        link.connect(worker.channel, worker.leader.pid)
        self._watched.pop(link.index, None)

    def new_segment(self, size: int) -> Segment:
        name = new_marker(self._marker)
        self._guardian.watch(self._marker, paths=removables(name))
        segment = Segment(name, size, create=True)
        self._held.callback(segment.unlink)
        self._keep_reachable(name)
        return segment

    def rollout_file(self, link: Link) -> RolloutFile:
        """The file for the rollouts of this worker and its replacements."""
        if link.index not in self._rollout_files:
            with deferred_interrupts():
                file = self._held.enter_context(contextlib.closing(ScratchFile()))
                self._guardian.watch(self._marker, paths=[file.path] if file.on_disk else [])
                self._held.callback(self._rollout_files.pop, link.index)  # That unmaps it.
                self._rollout_files[link.index] = RolloutFile(file.path)
        return self._rollout_files[link.index]

    def _keep_reachable(self, *things: str | Semaphore | None) -> None:
        """Hold the files of these segments or semaphores open. See `system/deleted.py`."""
        for path in shared_paths(*things):
            self._held.callback(os.close, os.open(path, os.O_RDONLY))

    def wake(self) -> None:
        """From any thread: end a wait for `wakes`."""
        if (wake := self._wake) is not None:
            wake.release()

    def note_leftovers(self, link: Link, paths: list[str]) -> None:
        self._workers[link.index].note_leftovers(paths)

    def inspect(self, link: ProcessLink) -> WorkerLost | None:
        """The error, if this worker is dead or has spent too long on one piece of work."""
        worker, words = self._workers[link.index], link.words
        steps, self._steps_seen[link.index] = self._steps_seen.get(link.index, 0), words[ch.STEPS]
        if steps < self._steps_seen[link.index]:  # Its rollout goes on, so spare asking the system.
            return None
        if worker.has_ended():
            return reports.crash(link, worker, self.site)
        if (progress := link.progress()) is None:
            self._watched.pop(link.index, None)
            return None
        operation, _ = ch.read_activity(progress[2])
        now = running_time()
        # Timed from when the parent first saw it, so the worker's step needs no clock.
        seen, since = self._watched.get(link.index, ((), now))
        if seen != progress:
            self._watched[link.index], since = (progress, now), now
        starting = operation in (ch.START, ch.BUILD, ch.ATTACH)
        option = "start_timeout" if starting else "step_timeout"
        limit = getattr(self._options, option) or math.inf
        # A call or a turn at the gate may take any time, as long as the worker is running.
        is_untimed = operation in (ch.CALL, ch.WAITING)
        if is_untimed and not (worker.leader and worker.leader.is_stopped()):
            self._watched[link.index], since, limit = (progress, now), now, math.inf
        is_deadlocked = worker.deadlock.is_deadlocked() and not words[ch.TIMERS]
        is_overdue = now - since >= limit
        if not (is_overdue or (is_deadlocked and limit > _SHORT_TIMEOUT)):
            return None
        if not worker.is_there():
            return reports.crash(link, worker, self.site)
        error = Deadlock() if is_deadlocked else StepTimeout()
        error.timeout = limit if is_overdue else now - since
        return reports.stuck(
            error, link, worker, self.site, option if is_overdue else None, progress[2]
        )

    def interrupt(self) -> None:
        """Have the workers that are busy drop their work, and close their envs."""
        for link, worker in zip(self.links, self._workers.values(), strict=False):
            if link.words[ch.SERVED] < link.sent and worker.process:
                worker.process.terminate()

    def kill(self, link: ProcessLink) -> None:
        """End a worker and its descendants. Its replies can still be read until `release`."""
        worker = self._workers[link.index]
        spare_daemons = self._options.keep_daemons or self._options.restart_limit > 0
        sweep = self._sweep({worker.marker: worker.leader}, spare_daemons)
        if not worker.has_ended():  # It hangs. Its other envs may yet be closed.
            sweep.resume()
            end_stuck(link, worker)
        sweep.finish(worker.leftovers)
        assert worker.process is not None
        worker.process.reap()
        if self.gatekeeper:
            self.gatekeeper.note_death(link.words)

    def release(self, link: ProcessLink) -> None:
        worker = self._workers[link.index]
        remove(worker.leftovers)  # Its last replies may have named more.
        worker.release()

    def _sweep(self, workers: Mapping[str, Leader | None], spare_daemons: bool) -> Sweep:
        return Sweep(workers, self._guardian.born, self._session if spare_daemons else None)

    def close(self, timeout: float | None = None) -> None:
        """Ask the workers to close their envs, then terminate them, then kill what is left."""
        workers = list(self._workers.values())
        if self._closed or not workers:
            self._held.close()
            return
        # The engine's marker finds the daemons of workers that were replaced.
        leaders = {self._marker: None} | {worker.marker: worker.leader for worker in workers}
        sweep = self._sweep(leaders, self._options.keep_daemons)
        try:
            sweep.resume()
            pairs = zip(self.links, workers, strict=False)
            live = [(link, worker) for link, worker in pairs if worker.is_there()]
            cut_short = end_in_good_order(live, timeout)
        finally:
            with deferred_interrupts(), self._held:
                self._closed = True
                sweep.finish(path for worker in workers for path in worker.leftovers)
                for worker in workers:
                    worker.release()
                recreate_if_missing(shared_paths(self._wake, self._gate))
                self._wake = self._gate = self.gatekeeper = None
        if cut_short:
            warnings.warn(
                f"close() of {name_envs(cut_short)} was cut short, so what it writes may be "
                "incomplete. Give it longer with close(timeout=...).",
                RuntimeWarning,
                stacklevel=callers_level(),
            )
