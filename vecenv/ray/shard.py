"""The local engine, running one node's share of a larger batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv.engine.description import ObservationMode
from vecenv.engine.dispatcher import Dispatcher
from vecenv.engine.link import Command, Link
from vecenv.engine.orders import Orders
from vecenv.engine.ownership import Slots
from vecenv.errors import WorkerLost
from vecenv.monitor.stalls import StallWarning
from vecenv.pickling import Sealed
from vecenv.ray import messages
from vecenv.shm import channel as ch
from vecenv.shm.buffers import HOME, Buffers, Plan
from vecenv.shm.failures import Failure
from vecenv.shm.messages import Reply, Report

CLEAN_START = (
    "Workers are fresh interpreters on the cluster's nodes, so each node needs the env's packages "
    "and files, and changes to imported modules must be made inside the factory."
)


class Unbuilt(Exception):
    """Its argument is the failures of the envs that could not be built."""


class Shard(Dispatcher):
    """Envs keep their ids, so every error, warning and recording has the caller's numbers.

    The shared arrays therefore begin with rows for the envs of earlier nodes. Those are never
    touched, and take no memory. `interrupted` says whether a wait for the stream should end early.
    """

    def __init__(self, job: messages.Start, interrupted: Callable[[], bool]) -> None:
        self._job = job
        self.envs = job.share.envs
        self.reports: list[Report] = []
        self.notices: list[str | Warning] = []
        self.new_settings: dict[int, dict[str, Sealed]] = {}
        mode = "different" if job.all_spaces else "same"
        # The factories are in the recipe, and are never unpickled here.
        stand_ins = [object] * len(self.envs)
        super().__init__(stand_ins, job.share.options, job.autoreset_mode, mode, stream=True)
        take_wake = self._crew.take_wake
        self._crew.take_wake = lambda block, seconds=None: take_wake(
            block and not interrupted(), seconds
        )
        if job.legacy:
            buffers, rows = self._buffers, slice(self.envs.start, None)
            banks = buffers.views(buffers.backup_bank)
            for bank, array in zip(banks, job.legacy.arrays, strict=True):
                bank[rows] = array
            buffers.backup_ended.view(buffers.dense.memory)[rows] = job.legacy.ended

    def _start(self, observation_mode: ObservationMode, mode: AutoresetMode, lend: bool) -> None:
        job, crew, first = self._job, self._crew, self.envs.start
        self.num_envs, self.slots = self.envs.stop, Slots(self.envs.stop)
        self._kind, crew.recipe = job.kind, job.recipe
        for link in self._links:
            link.envs = range(link.envs.start + first, link.envs.stop + first)
            crew.settings[link.index] = crew.settings[link.index]._replace(envs=link.envs)
        self._orders = Orders(self._links, local=False)
        if legacy := job.legacy:  # Each worker then acts as the replacement of a crashed one.
            self._seeds, self._settings, self._broken = legacy.seeds, legacy.settings, legacy.broken
            crew.names.update(legacy.report.names)
            for link, restarts in zip(self._links, legacy.restarts, strict=True):
                link.restarts, self._reports[link.index] = restarts, legacy.report
        super()._start(observation_mode, mode, lend)

    def _plan_buffers(self, mode: AutoresetMode, lend: bool) -> Buffers:
        # Without the check of the whole size. Each worker reserves its rows, or says it cannot.
        spaces = self.description.single_observation_space, self.description.single_action_space
        backup, workers = self._options.restarts > 0, len(self._links)
        return Buffers(Plan(self.num_envs, workers, *spaces, mode, backup))

    def _attach_command(self, link: Link) -> Command:
        if self._job.legacy and not self._running:
            self._reader.opaque.update(self._job.legacy.opaque)
        return super()._attach_command(link)

    def _absorb_reply(self, link: Link, command: Command, reply: Reply) -> None:
        if reply.failures and command.operation == ch.BUILD:
            self._give_up(lambda: Unbuilt(reply.failures))
        super()._absorb_reply(link, command, reply)
        if reply.report is not None:  # The caller compares the spaces, of all nodes at once.
            report = self._reports[link.index]
            self.reports.append(report)
            self._reports[link.index] = report._replace(spaces={0: report.spaces[link.envs.start]})
        if command.operation == ch.CALL and command.message.setting and self._options.restarts:
            self.new_settings.update({env: self._settings[env] for env in reply.returns})

    def _bury(self, link: Link, error: WorkerLost) -> None:
        error.worker = self._job.share.workers[link.index]
        local = f"worker {link.index} (pid {error.pid})"
        placed = f"worker {error.worker} (pid {error.pid} on {self._job.node})"
        error.args = (str(error).replace(local, placed, 1),)
        super()._bury(link, error)

    def _advice(self, link: Link, error: WorkerLost) -> str:
        if not self._running:
            return CLEAN_START
        return (
            super()._advice(link, error).replace(f"Worker {link.index}", f"Worker {error.worker}")
        )

    def _log_restart(self, link: Link, what: str, cause: str) -> None:
        self.notices.append(
            f"Rebuilding {what} (restart {link.restarts} of {self._options.restarts} on worker "
            f"{self._job.share.workers[link.index]}, {self._job.node}): {cause}"
        )

    def note_stall(self, warning: StallWarning) -> None:
        text = str(warning)
        if "serialised" in warning.causes:  # Its count of workers is for a single machine.
            text = text.partition(" Pass ")[0] + " Raise num_workers to overlap the waits."
            warning.env_ids = tuple(self.envs)
        warning.args = (f"On {self._job.node}: {text}",)
        self.notices.append(warning)

    def wake(self) -> None:
        """From any thread: have a wait for the stream look at `interrupted`."""
        for semaphore in self._crew._shared[:1]:
            semaphore.release()

    def step_batch(self, actions: Any) -> None:
        self._observer.steps += len(self.envs)
        rows = slice(self.envs.start, None)
        if loose := self._buffers.actions.write(actions, rows, len(self.envs), False):
            steps = self._orders._loose_actions(loose, self.envs)
            posts = [(link, Command(ch.STEP, message=step)) for link, step in steps.items()]
            self._submit(posts, "step", HOME)
        else:
            self._submit_plain("step", HOME)

    def pack(self, envs: np.ndarray, tickets: np.ndarray, reply: messages.Reply) -> None:
        """Put these envs' results in a reply. Where `collect` would raise, that goes in too."""
        tree, opaque = self._buffers.tree, self._reader.opaque
        results = self._reader.read(envs, HOME, True)
        reply.parcel = messages.Parcel(
            envs,
            tickets,
            {leaf.path: leaf.pick(results.observations) for leaf in tree.arrays},
            [leaf.path for leaf in tree.opaque],
            {env: opaque[env] for env in envs.tolist() if env in opaque} if opaque else {},
            *results[1:],
        )
        if self._failures:
            failed = self._failures.keys() & envs.tolist()
            reply.failures = [self._failures.pop(env) for env in failed]
        reply.broken = self._broken
        self.slots.release(envs)

    def take_returns(self) -> dict[int, Sealed | Failure | WorkerLost]:
        """What `collect_call` would unpickle or raise."""
        returns = {env: self._returns[env] for env in self._called}
        self._returns.clear()
        return returns
