"""Takes in what the workers on this machine reply, and enters it in the ledger and the log."""

import contextlib
import functools
from collections.abc import Iterator

from vecenv.engine.ledger import Ledger
from vecenv.engine.link import Command, Link
from vecenv.engine.processes import Processes
from vecenv.engine.protocol import EngineConfig
from vecenv.engine.remedies import PASS_SPAWN, StartAgain, is_refusal_of_a_fork, logger
from vecenv.engine.setup import Group
from vecenv.pickling import Kept, Sealed, unseal
from vecenv.shm import channel as ch
from vecenv.shm.failures import Failure, as_exception
from vecenv.shm.messages import Reply, Report
from vecenv.shm.restarts import Restart
from vecenv.shm.results import ResultReader
from vecenv.shm.segment import no_room
from vecenv.system.signals import deferred_interrupts


class Replies:
    """The one receiver of all links' replies."""

    reader: ResultReader
    """Set by the dispatcher for as long as there are shared arrays."""

    def __init__(self, group: Group, config: EngineConfig, ledger: Ledger) -> None:
        self.reports: dict[int, Report] = {}
        """What each worker found out by building its envs."""
        self.running = False
        """Whether every worker has been set up. Until then, no lost worker is replaced."""
        self._group, self._config, self._ledger = group, config, ledger
        self._slots, self._is_stream = ledger.slots, config.batch_size is not None
        self._forked = isinstance(group, Processes) and group.origin.method == "fork"
        self._warned_of_disk = False

    def absorb(
        self,
        link: Link,
        command: Command,
        reply: Reply | None,
        start: int,
        stop: int,
        last: bool,
        when: float,
    ) -> None:
        """Take in one reply to `command`. After an exception, the same reply may come again.

        Args:
            link: The worker's link.
            command: The command that it answers.
            reply: The reply's message, if the worker had anything to say.
            start: With `stop`, which of `command.envs` have finished.
            stop: See `start`.
            last: Whether the command is complete.
            when: The time at which those envs finished.
        """
        if reply is not None:
            self._absorb_message(link, command, reply)
        if stop and command.envs is not None:
            self._slots.arrive(command.envs[start:stop], command.ticket, when)
        elif self._is_stream and last and command.operation == ch.STEP:
            self._slots.arrived_together[link.envs] = command.ticket

    def _absorb_message(self, link: Link, command: Command, reply: Reply) -> None:
        if reply.overflow:
            self.reader.absorb(reply.overflow)
        if reply.leftovers and isinstance(self._group, Processes):
            self._group.note_leftovers(link, reply.leftovers)
        if reply.report is not None:
            self.reports[link.index] = unseal(reply.report)
            link.names = self.reports[link.index].names
        if reply.kind:
            link.kind, link.reason = reply.kind, reply.reason
        with self.interrupting_on_a_new_start():
            self._consider_starting_again(link, reply)
        if reply.unrecorded:
            self.warn_of_disk(reply.unrecorded)
        for count, restart, failure in reply.recovered:
            if count > link.restarts:
                link.restarts = link.words[ch.LOGGED] = count
                saved = failure.recording and f"To repeat it: vecenv replay {failure.recording}"
                advice = self._located(failure).advice
                cause = f"{failure}\n{failure.traceback}{advice}{saved or ''}"
                self.log_restart(link, "the env", restart, cause)
        self._enter_outcomes(link, command, reply)

    def _enter_outcomes(self, link: Link, command: Command, reply: Reply) -> None:
        """Enter what the envs returned or raised. A failure in setting up ends the run."""
        ledger = self._ledger
        failures = [self._located(failure) for failure in reply.failures]
        if command.operation == ch.CALL:
            returns = reply.returns
            if command.message.purpose == "rollout":
                returns = self._rollout_returns(link, reply)
            ledger.note_returns(command.message, returns | {f.env: f for f in failures})
        elif command.operation in (ch.RESET, ch.STEP):
            for failure in failures:
                ledger.fail(failure, command.ticket)
        elif failures and command.operation == ch.ATTACH:
            ledger.give_up(functools.partial(no_room, self.reader.buffers.layout.size))
        elif failures:
            advice = self.advice_on_building(link, failures[0].env, failures[0].unresolved)
            ledger.give_up(functools.partial(as_exception, failures, advice))

    def _rollout_returns(self, link: Link, reply: Reply) -> dict[int, Sealed]:
        """The worker's first env gets what the rollout returned, with views of its arrays."""
        assert isinstance(self._group, Processes)
        returns: dict[int, Sealed] = dict.fromkeys(link.envs, Kept(None))
        if reply.regions:
            arrays = self._group.rollout_file(link).views(reply.regions)
            returns[link.envs.start] = Kept((reply.returns[link.envs.start], arrays))
        return returns

    def _located(self, failure: Failure) -> Failure:
        """The failure, with what only the parent knows: its node, and whether it ran in a fork."""
        advice = PASS_SPAWN if self._forked and is_refusal_of_a_fork(failure.summary) else ""
        return failure._replace(node=self._group.site.node, advice=advice)

    def _consider_starting_again(self, link: Link, reply: Reply) -> None:
        """Raises `StartAgain` if the reply shows that the envs need another kind of workers."""
        remedies = self._config.remedies
        if reply.sign:
            remedies.found_shared_state(reply.sign)
        for failure in (*reply.failures, *(failure for _, _, failure in reply.recovered)):
            if is_refusal_of_a_fork(failure.summary):
                remedies.fork_failed(str(failure).partition("\n")[0])
            if not failure.unresolved and self.is_second_to_be_built(link, failure.env):
                remedies.suspect_sharing(f"env {failure.env} failed to be built beside another")

    @contextlib.contextmanager
    def interrupting_on_a_new_start(self) -> Iterator[None]:
        """On `StartAgain`, interrupt the workers, which need not finish building their envs."""
        try:
            yield
        except StartAgain:
            if isinstance(self._group, Processes):
                self._group.interrupt()
            raise

    def is_second_to_be_built(self, link: Link, env: int | None) -> bool:
        """Whether a failure of this env suggests that a process can hold only one."""
        return env == link.envs.start + 1 and not self.running

    def advice_on_building(self, link: Link, env: int | None, unresolved: bool = False) -> str:
        """What to tell the user, if anything, about an env that could not be built."""
        group = self._group
        if not isinstance(group, Processes):
            return ""
        if unresolved and group.site.node:
            return "Each node needs the env's packages and files."
        if not unresolved and self.is_second_to_be_built(link, env):
            return (
                f"Env {link.envs.start} was built in the same process just before. If a process "
                "can hold only one of these envs, pass num_workers equal to the number of envs."
            )
        return ""

    @deferred_interrupts()
    def warn_of_disk(self, cause: str) -> None:
        """Log, once only, that an env's log or recording could not be written."""
        if not self._warned_of_disk:
            self._warned_of_disk, node = True, self._group.site.node
            logger.warning(
                "%s%s is full or gone (%s). The run goes on, but what fails meanwhile may leave "
                "no recording. This is said only once.",
                "record_dir" if self._config.options.record_dir else "The temporary folder",
                f" on {node}" if node else "",
                cause,
            )

    @deferred_interrupts()  # `logging` would swallow a signal handler's exception.
    def log_restart(self, link: Link, what: str, restart: Restart, cause: str) -> None:
        """Log that `what`, an env or the whole worker, is being rebuilt."""
        site = self._group.site
        node = f", {site.node}" if site.node else ""
        worker = f"worker {site.first_worker + link.index}{node}"
        logger.warning("Rebuilding %s (%s on %s): %s", what, restart, worker, cause)
