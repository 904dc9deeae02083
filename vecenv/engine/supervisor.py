"""Sets workers up, takes in their replies, and replaces those that are lost."""

import contextlib
import copy
import functools
import logging
import os
from collections.abc import Iterator

import numpy as np
from gymnasium import Space

from vecenv.engine.description import own_mode
from vecenv.engine.in_process import InProcess
from vecenv.engine.ledger import Ledger
from vecenv.engine.link import Command, Link
from vecenv.engine.orders import share_of
from vecenv.engine.processes import Processes
from vecenv.engine.protocol import EngineConfig
from vecenv.engine.remedies import PASS_SPAWN, StartAgain, is_refusal_of_a_fork
from vecenv.engine.reports import add_advice, name_moment
from vecenv.engine.siblings import WaitsForSiblings, warn_of_wait
from vecenv.errors import Deadlock, VecEnvError, WorkerLost
from vecenv.pickling import unseal
from vecenv.shm import channel as ch
from vecenv.shm.buffers import Buffers, Plan
from vecenv.shm.failures import Failure, as_exception
from vecenv.shm.messages import Attach, Build, Reply, Report, Step
from vecenv.shm.restarts import Allowance, Restart
from vecenv.shm.results import ResultReader
from vecenv.shm.segment import free_bytes, no_room
from vecenv.storage import log, recording
from vecenv.system.signals import deferred_interrupts

logger = logging.getLogger("vecenv")

# Below this size, copying a batch of observations is cheaper than lending it.
_LEND_FROM_BYTES = 128 << 10
_SPARE_BANKS = 3  # The caller's current and previous batch, and the one being written.


class Supervisor:
    """`reader` exists from `allocate` until `release`."""

    reader: ResultReader

    def __init__(self, group: Processes | InProcess, config: EngineConfig, ledger: Ledger) -> None:
        self.reports: dict[int, Report] = {}
        self.running = False
        """Whether every worker has been set up. Until then, a loss is the end."""
        self._group, self._config, self._ledger = group, config, ledger
        self._options = config.options
        self._allowances = [Allowance(self._options.restart_limit) for _ in group.links]
        self._warned_of_disk = False
        self._remedies = config.remedies
        self._forked = isinstance(group, Processes) and group.origin.method == "fork"
        self._waits = WaitsForSiblings()

    def post_build(self, link: Link, pause: float = 0.0) -> None:
        group, options = self._group, self._options
        job = Build(
            group.recipe._replace(factories=share_of(group.recipe.factories, link.envs)),
            self._config.observation_mode == "different",
            link.restarts,
            options.restart_limit,
            pause,
            share_of(self._ledger.seeds, link.envs),
            share_of(self._ledger.settings, link.envs),
            None if options.record_dir is None else str(options.record_dir),
            group.log_dir,
            self._config.hosted,
            options.fast,
            options.checkpoints,
            self._config.randomness,
            self._remedies.one_per_env,
            len(group.site.envs),
        )
        link.post(Command(ch.BUILD, message=job))

    def allocate(self, observation_space: Space, action_space: Space) -> None:
        """On a node, the arrays have rows for the other nodes' envs too, which take no memory."""
        group, config, envs = self._group, self._config, self._group.site.envs
        plan = Plan(
            len(self._ledger.slots.everyone),
            len(group.links),
            observation_space,
            action_space,
            own_mode(self.reports[0].metadata) if config.hosted else config.autoreset_mode,
            keep_backup=self._options.restart_limit > 0,
        )
        buffers = Buffers(plan)
        free = free_bytes() if isinstance(group, Processes) else float("inf")
        if (needed := buffers.layout.size * len(envs) // plan.num_envs) > free:
            raise no_room(needed)
        if config.copy and config.batch_size is None and buffers.bank_bytes >= _LEND_FROM_BYTES:
            roomier = Buffers(plan._replace(spare_banks=_SPARE_BANKS))
            if roomier.layout.size < min(free / 4, 2 << 30):  # Simulators need some too.
                buffers = roomier
        with deferred_interrupts():
            dense = group.new_segment(buffers.layout.size)
            buffers.attach(dense, group.new_segment(buffers.sparse_layout.size))
        self.reader = ResultReader(buffers, self._ledger.open_part)

    def release(self) -> None:
        """The mappings go with the last view of them."""
        vars(self).pop("reader", None)
        for link in self._group.links:
            link.disconnect()

    def post_attach(self, link: Link) -> None:
        buffers, opaque = self.reader.buffers, self.reader.loose.observations
        dense, sparse = (s.name or s for s in (buffers.dense, buffers.sparse))
        last_good = share_of(opaque, link.envs)
        link.post(Command(ch.ATTACH, message=Attach(buffers.plan, dense, sparse, last_good)))

    def absorb(
        self,
        link: Link,
        command: Command,
        reply: Reply | None,
        finished: np.ndarray | None,
        when: float,
    ) -> None:
        """Take in one answer. After an exception, this may be given the same one again."""
        if reply is not None:
            self._absorb_reply(link, command, reply)
        if finished is not None:
            self._ledger.slots.arrive(finished, command.ticket, when)

    def _absorb_reply(self, link: Link, command: Command, reply: Reply) -> None:
        group, ledger = self._group, self._ledger
        if reply.loose:
            self.reader.absorb(reply.loose)
        if reply.leftovers and isinstance(group, Processes):
            group.note_leftovers(link, reply.leftovers)
        if reply.report is not None:
            self.reports[link.index] = unseal(reply.report)
            link.names = self.reports[link.index].names
        if reply.kind:
            link.kind, link.reason = reply.kind, reply.reason
        with self._interrupting_the_others():
            self._consider_starting_again(link, reply)
        if reply.unrecorded:
            self._warn_of_disk(reply.unrecorded)
        for count, restart, failure in reply.recovered:
            if count > link.restarts:
                link.restarts = link.words[ch.LOGGED] = count
                saved = failure.recording and f"To repeat it: vecenv replay {failure.recording}"
                cause = (
                    f"{failure}\n{failure.traceback}{self._located(failure).advice}{saved or ''}"
                )
                self._log_restart(link, "the env", restart, cause)
        failures = [self._located(failure) for failure in reply.failures]
        if command.operation == ch.CALL:
            ledger.note_returns(command.message, reply.returns | {f.env: f for f in failures})
        elif command.operation in (ch.RESET, ch.STEP):
            for failure in failures:
                ledger.fail(failure, command.ticket)
        elif failures and command.operation == ch.ATTACH:
            ledger.give_up(functools.partial(no_room, self.reader.buffers.layout.size))
        elif failures:
            advice = self._advice_on_building(link, failures[0].env, failures[0].unresolved)
            ledger.give_up(functools.partial(as_exception, failures, advice))

    def _located(self, failure: Failure) -> Failure:
        advice = PASS_SPAWN if self._forked and is_refusal_of_a_fork(failure.summary) else ""
        return failure._replace(node=self._group.site.node, advice=advice)

    def _consider_starting_again(self, link: Link, reply: Reply) -> None:
        if reply.sign:
            self._remedies.found_shared_state(reply.sign)
        for failure in (*reply.failures, *(failure for _, _, failure in reply.recovered)):
            if is_refusal_of_a_fork(failure.summary):
                self._remedies.fork_failed(str(failure).partition("\n")[0])
            if not failure.unresolved and self._is_second_to_be_built(link, failure.env):
                self._remedies.suspect_sharing(
                    f"env {failure.env} failed to be built beside another"
                )

    def _is_second_to_be_built(self, link: Link, env: int | None) -> bool:
        return env == link.envs.start + 1 and not self.running

    @contextlib.contextmanager
    def _interrupting_the_others(self) -> Iterator[None]:
        """Workers that are about to be replaced need not finish building their envs."""
        try:
            yield
        except StartAgain:
            if isinstance(self._group, Processes):
                self._group.interrupt()
            raise

    def look(self) -> None:
        """Take every reply, and deal with dead or stuck workers."""
        group = self._group
        for link in group.links:
            link.drain(self.absorb)
        if isinstance(group, Processes):
            # An exception could otherwise lose an exit code, or leave a worker half replaced.
            with deferred_interrupts(), self._interrupting_the_others():
                for link in group.links:
                    if error := group.inspect(link):
                        self._consider_loss(link, error)
                        restart = self._end(group, link, error)
                        self._replace(group, link, error, restart)
                if group.gatekeeper:
                    group.gatekeeper.recount([link.words for link in group.links])
                if waiting := self._waits.find(group.links):
                    self._remedies.suspect_sharing(waiting)
            if waiting:
                warn_of_wait(waiting)

    def _consider_loss(self, link: Link, error: WorkerLost) -> None:
        if isinstance(error, Deadlock) and self._forked:
            self._remedies.fork_failed(f"a forked worker deadlocked {name_moment(error.operation)}")
            add_advice(error, PASS_SPAWN)
        elif self._is_second_to_be_built(link, error.env_id):
            self._remedies.suspect_sharing(f"env {error.env_id} failed to be built beside another")

    def _end(self, group: Processes, link: Link, error: WorkerLost) -> Restart:
        """End a lost worker, and give up unless it may be replaced."""
        options = self._options
        group.kill(link)
        link.drain(self.absorb)
        self._record(group, error)
        steps = ch.steps_served(link.words, len(link.envs))
        if self.running and (restart := self._allowances[link.index].spend(steps)):
            return restart
        if not self.running:
            add_advice(error, self._advice_on_building(link, error.env_id))
        elif options.on_failure == "restart":
            add_advice(
                error, f"Worker {error.worker} has used up max_restarts={options.restart_limit}."
            )
        else:
            can_record = not (options.record_dir or self._config.hosted or error.env_id is None)
            replay = ", or record_dir=... to replay it" if can_record else ""
            add_advice(error, f'Pass on_failure="restart" to carry on{replay}.')
        self._ledger.give_up(functools.partial(copy.copy, error))

    def _record(self, group: Processes, error: WorkerLost) -> None:
        env, folder = error.env_id, self._options.record_dir
        if env is None or not folder or not group.log_dir:
            return
        path, headline = log.path_of(group.log_dir, env), str(error).splitlines()[0]
        try:
            unbuilt = error.operation == "construction" and not os.path.exists(path)
            entries = b"" if unbuilt else log.left_behind(path)
            error.recording = recording.save(str(folder), group.recipe, env, headline, entries)
        except OSError as cause:
            self._warn_of_disk(str(cause))
            add_advice(error, f"It could not be recorded: {cause}")
        else:
            add_advice(error, f"To repeat it: vecenv replay {error.recording}")

    def _warn_of_disk(self, cause: str) -> None:
        if not self._warned_of_disk:
            self._warned_of_disk, node = True, self._group.site.node
            logger.warning(
                "%s%s is full or gone (%s). The run goes on, but what fails meanwhile may leave "
                "no recording. This is said only once.",
                "record_dir" if self._options.record_dir else "The temporary folder",
                f" on {node}" if node else "",
                cause,
            )

    def _replace(self, group: Processes, link: Link, error: WorkerLost, restart: Restart) -> None:
        """Start a new worker, and give it the commands that the old one left unanswered."""
        link.restarts += 1
        self._log_restart(link, "the worker", restart, str(error))
        commands = link.unanswered()
        if error.operation == "call" and commands and commands[0].operation == ch.CALL:
            call = commands.pop(0).message  # Sent again, it would probably do the same again.
            self._ledger.note_returns(call, dict.fromkeys(call.calls, error))
        if error.operation == "reset" and commands and commands[0].operation == ch.RESET:
            commands[0] = _without_seed(commands[0], error.env_id)
        try:
            group.release(link)
            group.start_worker(link)
        except Exception as cause:
            problem = f"{error}\nIts replacement could not be started: {cause!r}"
            self._ledger.give_up(functools.partial(VecEnvError, problem))
        self.post_build(link, restart.pause)
        self.post_attach(link)
        for command in commands:
            if command.ticket:
                link.post(_for_its_envs(command))

    def _advice_on_building(self, link: Link, env: int | None, unresolved: bool = False) -> str:
        group = self._group
        if not isinstance(group, Processes):
            return ""
        if unresolved and group.site.node:
            return "Each node needs the env's packages and files."
        if not unresolved and self._is_second_to_be_built(link, env):
            return (
                f"Env {link.envs.start} was built in the same process just before. If a process "
                "can hold only one of these envs, pass num_workers equal to the number of envs."
            )
        return ""

    def _log_restart(self, link: Link, what: str, restart: Restart, cause: str) -> None:
        site = self._group.site
        worker = f"worker {site.first_worker + link.index}" + (
            f", {site.node}" if site.node else ""
        )
        logger.warning("Rebuilding %s (%s on %s): %s", what, restart, worker, cause)


def _without_seed(command: Command, culprit: int | None) -> Command:
    """The same seed might crash the env again. Without one, it gets a seed derived from it."""
    arguments = {
        env: (None if env == culprit else seed, options)
        for env, (seed, options) in command.message.items()
    }
    return command._replace(message=arguments)


def _for_its_envs(command: Command) -> Command:
    """A command as a replacement worker needs it, without the envs that had finished."""
    if command.envs is None or not command.in_pieces:
        return command
    envs, message = command.envs.tolist(), command.message
    if command.operation == ch.RESET:
        return command._replace(message={env: message[env] for env in envs})
    return command._replace(message=Step(envs, message.actions if message else None))
