"""Finds worker processes that are dead or stuck, and replaces them or ends the run."""

import copy
import functools
import os

from vecenv.engine.ledger import Ledger
from vecenv.engine.link import Command
from vecenv.engine.process_link import ProcessLink
from vecenv.engine.processes import Processes
from vecenv.engine.protocol import EngineConfig
from vecenv.engine.remedies import PASS_SPAWN
from vecenv.engine.replies import Replies
from vecenv.engine.reports import add_advice, name_moment
from vecenv.engine.restarting import RestartPolicy
from vecenv.engine.setup import attach_command, build_command
from vecenv.engine.siblings import WaitsForSiblings, warn_of_wait
from vecenv.errors import Deadlock, VecEnvError, WorkerLost
from vecenv.shm import channel as ch
from vecenv.shm.messages import Step
from vecenv.shm.restarts import Restart
from vecenv.storage import log, recording
from vecenv.system.signals import deferred_interrupts


class Supervisor:
    """Watches one machine's workers. It has no thread: the dispatcher calls it while waiting."""

    def __init__(
        self, group: Processes, replies: Replies, config: EngineConfig, ledger: Ledger
    ) -> None:
        self._group, self._replies, self._config, self._ledger = group, replies, config, ledger
        self._policy = RestartPolicy(len(group.links), config.options, ledger)
        self._waits = WaitsForSiblings()

    def check_workers(self) -> None:
        """Take in every reply that has come, and then deal with dead or stuck workers."""
        group = self._group
        for link in group.links:
            link.drain(self._replies.absorb)
        # An exception could otherwise lose an exit code, or leave a worker half replaced.
        with deferred_interrupts(), self._replies.interrupting_on_a_new_start():
            for link in group.links:
                if error := group.inspect(link):
                    self._consider_starting_again(link, error)
                    group.kill(link)
                    link.drain(self._replies.absorb)
                    self._save_recording(error)
                    self._replace(link, error, self._grant_restart(link, error))
            if group.gatekeeper:
                group.gatekeeper.recount([link.words for link in group.links])
            if waiting := self._waits.find(group.links):
                self._config.remedies.suspect_sharing(waiting)
        if waiting:
            warn_of_wait(waiting)

    def _consider_starting_again(self, link: ProcessLink, error: WorkerLost) -> None:
        """Raises `StartAgain` if the loss shows that the envs need another kind of workers."""
        remedies = self._config.remedies
        if isinstance(error, Deadlock) and self._group.origin.method == "fork":
            remedies.fork_failed(f"a forked worker deadlocked {name_moment(error.operation)}")
            add_advice(error, PASS_SPAWN)
        elif self._replies.is_second_to_be_built(link, error.env_id):
            remedies.suspect_sharing(f"env {error.env_id} failed to be built beside another")

    def _save_recording(self, error: WorkerLost) -> None:
        """With `record_dir`, turn the log of the env that is to blame into a recording."""
        env, folder, log_dir = error.env_id, self._config.options.record_dir, self._group.log_dir
        if env is None or not folder or not log_dir:
            return
        path, headline = log.path_of(log_dir, env), str(error).splitlines()[0]
        try:
            unbuilt = error.operation == "construction" and not os.path.exists(path)
            entries = b"" if unbuilt else log.left_behind(path)
            recipe = self._group.recipe
            error.recording = recording.save(str(folder), recipe, env, headline, entries)
        except OSError as cause:
            self._replies.warn_of_disk(str(cause))
            add_advice(error, f"It could not be recorded: {cause}")
        else:
            add_advice(error, f"To repeat it: vecenv replay {error.recording}")

    def _grant_restart(self, link: ProcessLink, error: WorkerLost) -> Restart:
        """The restart that the lost worker may have. Without one, this ends the run."""
        if not self._replies.running:
            add_advice(error, self._replies.advice_on_building(link, error.env_id))
            self._ledger.give_up(functools.partial(copy.copy, error))
        config = self._config
        can_record = not (config.options.record_dir or config.hosted or error.env_id is None)
        replay = ", or record_dir=... to replay it" if can_record else ""
        steps = ch.steps_served(link.words, len(link.envs))
        return self._policy.grant(link.index, f"Worker {error.worker}", error, steps, replay)

    def _replace(self, link: ProcessLink, error: WorkerLost, restart: Restart) -> None:
        """Start a new worker, and give it the commands that the old one left unanswered."""
        group = self._group
        link.restarts += 1
        self._replies.log_restart(link, "the worker", restart, str(error))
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
        link.post(build_command(group, link, self._config, self._ledger, restart.pause))
        link.post(attach_command(link, self._replies.reader))
        for command in commands:
            if command.ticket:
                link.post(_without_finished_envs(command))


def _without_seed(reset: Command, culprit: int | None) -> Command:
    """The same seed might crash the culprit again. Given none, it gets one derived from that."""
    arguments = {
        env: (None if env == culprit else seed, options)
        for env, (seed, options) in reset.message.items()
    }
    return reset._replace(message=arguments)


def _without_finished_envs(command: Command) -> Command:
    """The command, with a message that names only the envs that are still in `command.envs`."""
    if command.envs is None:
        return command
    envs, message = command.envs.tolist(), command.message
    if command.operation == ch.RESET:
        return command._replace(message={env: message[env] for env in envs})
    return command._replace(message=Step(envs, message.actions if message else None))
