"""Starts an engine's workers, takes in their replies, and deals with those that are lost."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

from gymnasium.vector import AutoresetMode

from vecenv.engine.description import ObservationMode, describe
from vecenv.engine.in_process import LocalCrew
from vecenv.engine.link import Command, Link
from vecenv.engine.options import Options
from vecenv.engine.ownership import Slots
from vecenv.engine.processes import Crew
from vecenv.engine.reports import CLEAN_START, add_advice
from vecenv.errors import VecEnvError, WorkerLost
from vecenv.pickling import Sealed, unseal
from vecenv.shm import channel as ch
from vecenv.shm.buffers import Buffers, Plan
from vecenv.shm.failures import Failure, as_exception
from vecenv.shm.messages import Attach, Build, Recipe, Reply, Report, Reset, Step
from vecenv.shm.results import ResultReader
from vecenv.shm.segment import free_bytes, no_room
from vecenv.shm.waiting import Waiter
from vecenv.storage import recording
from vecenv.system.signals import deferred_interrupts
from vecenv.workers.kinds import kind_of

logger = logging.getLogger("vecenv")

POLL_SECONDS = 0.05
"""How long the parent sleeps between looks at its workers' health."""

# Below this size, copying a batch of observations is cheaper than lending it.
_LEND_FROM_BYTES = 128 << 10
_SPARE_BANKS = 3  # The caller's current and previous batch, and the one being written.


class Supervisor:
    """The part of the dispatcher that faces the workers."""

    pending: str | None

    def __init__(self, env_fns: Sequence[Callable], options: Options) -> None:
        self.num_envs = len(env_fns)
        self.slots = Slots(self.num_envs)
        self._options, self._kind = options, kind_of(env_fns)
        self._crew: Any = LocalCrew(env_fns) if options.num_workers == 0 else Crew(env_fns, options)
        self._links: list[Link] = self._crew.links
        self._waiter = Waiter(self._crew.spin)
        self._next_look = 0.0
        self._running = False
        self._fatal: Callable[[], BaseException] | None = None
        self._reports: dict[int, Report] = {}
        self._failures: dict[int, Failure] = {}
        """Exceptions in a reset or step that the caller has not seen."""
        self._broken: set[int] = set()
        """Envs that raised, and have not been reset since."""
        self._returns: dict[int, Sealed | Failure | WorkerLost] = {}
        self._seeds: dict[int, int] = {}
        self._settings: dict[int, dict[str, Sealed]] = {}

    def _start(self, observation_mode: ObservationMode, mode: AutoresetMode, lend: bool) -> None:
        crew = self._crew
        with deferred_interrupts():
            crew.start()
        for link in self._links:
            link.post(self._build_command(link, observation_mode == "different"))
        self._await(self._links, None)
        reports = [self._reports[link.index] for link in self._links]
        self.description = describe(reports, observation_mode)
        self._buffers = buffers = self._plan_buffers(mode, lend)
        with deferred_interrupts():
            dense = crew.new_segment(buffers.layout.size)
            buffers.attach(dense, crew.new_segment(buffers.sparse_layout.size))
        self._reader = ResultReader(buffers)
        for link in self._links:
            link.post(self._attach_command(link))
        self._await(self._links, None)
        self._running = True

    def _plan_buffers(self, mode: AutoresetMode, lend: bool) -> Buffers:
        spaces = self.description.single_observation_space, self.description.single_action_space
        buffers = Buffers(
            Plan(self.num_envs, len(self._links), *spaces, mode, self._options.restarts > 0)
        )
        free = float("inf") if self._crew.local else free_bytes()
        if buffers.layout.size > free:
            raise no_room(buffers.layout.size)
        if lend and buffers.bank_bytes >= _LEND_FROM_BYTES:
            roomier = Buffers(buffers.plan._replace(spare_banks=_SPARE_BANKS))
            if roomier.layout.size < min(free / 4, 2 << 30):  # Simulators need some too.
                return roomier
        return buffers

    def _build_command(self, link: Link, all_spaces: bool = False) -> Command:
        def share(by_env: dict[int, Any]) -> dict[int, Any]:
            return {env: by_env[env] for env in link.envs if env in by_env}

        crew, options = self._crew, self._options
        job = Build(
            Recipe(share(crew.recipe.factories), crew.recipe.registrations),
            all_spaces,
            link.restarts,
            options.restarts,
            share(self._seeds),
            share(self._settings),
            None if options.record_dir is None else str(options.record_dir),
            crew.log_dir,
            self._kind,
        )
        return Command(ch.BUILD, message=job)

    def _attach_command(self, link: Link) -> Command:
        buffers, opaque = self._buffers, self._reader.opaque
        dense, sparse = (s.name or s for s in (buffers.dense, buffers.sparse))
        last_good = {env: opaque[env] for env in link.envs if env in opaque}
        return Command(ch.ATTACH, message=Attach(buffers.plan, dense, sparse, last_good))

    def _await(self, links: Sequence[Link], timeout: float | None) -> bool:
        """Wait until these workers have answered everything."""
        wait, absorb = self._waiter.wait, self._absorb
        deadline = None if timeout is None else monotonic() + timeout
        while True:
            for link in links:
                if link.answered != link.words[ch.SENT]:
                    break
            else:
                return True
            left = POLL_SECONDS if deadline is None else min(POLL_SECONDS, deadline - monotonic())
            if wait(link.take_done, max(left, 0.0)):
                link.take(absorb)
                if monotonic() < self._next_look:  # Steady replies must not hide a dead worker.
                    continue
            self._supervise()
            if left <= 0:
                return not any(link.busy for link in links)

    def _absorb(
        self, link: Link, command: Command, start: int, stop: int, reply: Reply | None, when: float
    ) -> None:
        """Take in one reply. After Ctrl-C this may be given the same one again."""
        operation, _, ticket, envs, message = command
        if operation == ch.RESET and self._broken:
            for env in message.arguments if envs is None else envs[start:stop].tolist():
                self._broken.discard(env)
                self._failures.pop(env, None)
        if reply is not None:
            self._absorb_reply(link, command, reply)
        if envs is not None:
            self.slots.arrive(envs[start] if stop - start == 1 else envs[start:stop], ticket, when)

    def _absorb_reply(self, link: Link, command: Command, reply: Reply) -> None:
        if reply.loose:
            self._reader.absorb(reply.loose)
        if reply.leftovers:
            self._crew.note_leftovers(link, reply.leftovers)
        if reply.report is not None:
            self._reports[link.index] = report = unseal(reply.report)
            self._crew.names.update(report.names)
        if reply.kind:
            self._reports[link.index] = self._reports[link.index]._replace(kind=reply.kind)
        for restart, failure in reply.recovered:
            if restart > link.restarts:
                link.restarts = restart
                saved = (
                    f"To repeat it: vecenv replay {failure.recording}" if failure.recording else ""
                )
                self._log_restart(link, "the env", f"{failure}\n{failure.traceback}{saved}")
        if command.operation == ch.CALL:
            self._returns.update(reply.returns)
            self._returns.update({failure.env: failure for failure in reply.failures})
            if (name := command.message.setting) and self._options.restarts:
                for env in reply.returns:
                    settings = self._settings.setdefault(env, {})
                    settings.pop(name, None)  # They are applied again in this order.
                    settings[name] = command.message.calls[env]
        elif command.operation in (ch.RESET, ch.STEP):
            self._broken.update(failure.env for failure in reply.failures)
            self._failures.update({failure.env: failure for failure in reply.failures})
        elif reply.failures and command.operation == ch.ATTACH:
            self._give_up(lambda: no_room(self._buffers.layout.size))
        elif reply.failures:
            fresh = self._crew.method in ("spawn", "forkserver")
            self._give_up(lambda: as_exception(reply.failures, CLEAN_START if fresh else ""))

    def _give_up(self, make_error: Callable[[], BaseException]) -> None:
        # A new error each time: a stored one would keep its traceback's frames, and so the front.
        self._fatal, self.pending = make_error, None
        raise make_error()

    def _supervise(self) -> None:
        self._next_look = monotonic() + POLL_SECONDS
        for link in self._links:
            self._drain(link)
        # Ctrl-C could otherwise lose an exit code, or leave a worker half replaced.
        with deferred_interrupts():
            for link in self._links:
                if error := self._crew.inspect(link):
                    self._bury(link, error)

    def _drain(self, link: Link) -> None:
        """Take every reply, even one whose token Ctrl-C lost."""
        while link.take_done(False) | link.take(self._absorb):
            pass

    def _bury(self, link: Link, error: WorkerLost) -> None:
        crew, options = self._crew, self._options
        crew.kill(link)
        self._drain(link)
        if error.env_id is not None and crew.log_dir:
            headline = str(error).splitlines()[0]
            folders = str(options.record_dir), crew.log_dir
            error.recording = recording.save(*folders, crew.recipe, error.env_id, headline)
        if error.recording:
            add_advice(error, f"To repeat it: vecenv replay {error.recording}")
        if not self._running or link.restarts >= options.restarts:
            if advice := self._advice(link, error):
                add_advice(error, advice)
            self._give_up(lambda: copy.copy(error))
        link.restarts += 1
        self._log_restart(link, "the worker", str(error))
        commands = link.unanswered()
        if error.operation == "call" and commands and commands[0].operation == ch.CALL:
            # Sent again, the call would probably do the same again.
            self._returns.update(dict.fromkeys(commands.pop(0).message.calls, error))
        if error.operation == "reset" and commands and commands[0].operation == ch.RESET:
            commands[0] = _without_seed(commands[0], error.env_id)
        try:
            crew.release(link)
            crew.start_worker(link)
        except Exception as cause:
            problem = f"{error}\nIts replacement could not be started: {cause!r}"
            self._give_up(lambda: VecEnvError(problem))
        link.post(self._build_command(link))
        link.post(self._attach_command(link))
        for command in commands:
            if command.operation not in (ch.BUILD, ch.ATTACH):
                link.post(_for_its_envs(command))

    def _advice(self, link: Link, error: WorkerLost) -> str:
        options = self._options
        if not self._running:
            return "" if self._crew.method == "fork" else CLEAN_START
        if options.on_failure == "restart":
            return f"Worker {link.index} has used up max_restarts={options.restarts}."
        replay = "" if options.record_dir else ", or record_dir=... to replay it"
        return f'Pass on_failure="restart" to carry on{replay}.'

    def _log_restart(self, link: Link, what: str, cause: str) -> None:
        count = f"restart {link.restarts} of {self._options.restarts} on worker {link.index}"
        logger.warning("Rebuilding %s (%s): %s", what, count, cause)


def _without_seed(command: Command, culprit: int | None) -> Command:
    """The same seed might crash the env again. Without one, it gets a seed derived from it."""
    arguments = {
        env: (None if env == culprit else seed, options)
        for env, (seed, options) in command.message.arguments.items()
    }
    return command._replace(message=Reset(arguments))


def _for_its_envs(command: Command) -> Command:
    """A streamed command as a replacement worker needs it, without the envs that had finished."""
    if command.envs is None:
        return command
    envs, message = command.envs.tolist(), command.message
    if command.operation == ch.RESET:
        return command._replace(message=Reset({env: message.arguments[env] for env in envs}))
    return command._replace(message=Step(envs, message.actions if message else None))
