"""`num_workers=0`: each command runs in the caller's process, as it is posted."""

import contextlib
import os
import shutil
from collections import deque
from collections.abc import Callable, Sequence
from time import perf_counter

from vecenv.engine.guardian import guarding
from vecenv.engine.link import Absorb, Command, Link
from vecenv.engine.placement import Site
from vecenv.engine.protocol import EngineConfig
from vecenv.shm import channel as ch
from vecenv.shm.channel import FINISHED, SERVED
from vecenv.shm.messages import Recipe, Reply
from vecenv.shm.segment import Segment
from vecenv.shm.waiting import Waiter
from vecenv.storage import log
from vecenv.workers.runner import Runner
from vecenv.workers.script import Script


class DirectLink(Link):
    """Calls a `Runner` with each command, and keeps its replies until they are received."""

    def __init__(self, env_fns: Sequence[Callable], is_stream: bool) -> None:
        super().__init__(0, range(len(env_fns)))
        self._is_stream = is_stream
        self.pid, self.words = os.getpid(), [0] * ch.WORD_COUNT
        self._runner = Runner(self.envs, self.words, self._keep, Script(env_fns))
        self._replies: deque[tuple[Command, Reply | None, int, int, bool, float]] = deque()
        self._command = Command(ch.IDLE)
        self._is_complete = True

    def post(self, command: Command) -> None:
        operation, ticket, bank, envs, message = command
        if ticket != self._command.ticket or not ticket:
            self._command, self._is_complete = command, False
            self._runner.run(operation, ticket, bank, envs is not None, message)
        elif not self._is_complete:  # Ctrl-C broke into the envs, and the engine is posting again.
            self._runner.abandon(self.envs if envs is None else envs.tolist(), envs is not None)
        self._is_complete = True

    def _keep(self, reply: Reply | None, start: int, stop: int, last: bool) -> None:
        if reply is not None or stop or self._is_stream:  # A batch needs no word that all is well.
            self._replies.append((self._command, reply, start, stop, last, stop and perf_counter()))
            self.words[FINISHED] += stop - start
        self.words[SERVED] += last

    def receive(self, absorb: Absorb, timeout: float) -> bool:
        replies = self._replies
        while replies:
            absorb(self, *replies[0])
            replies.popleft()
        return True

    def drain(self, absorb: Absorb) -> None:
        self.receive(absorb, 0.0)

    def progress(self) -> None:
        return None

    def close(self) -> None:
        """Close the envs, and let them go."""
        if runner := vars(self).pop("_runner", None):
            runner.close()


class InProcess:
    """Takes the place of `Processes`. An env that crashes or hangs takes the caller with it."""

    recipe = Recipe({}, {})

    def __init__(self, env_fns: Sequence[Callable], config: EngineConfig) -> None:
        self.log_dir = log.new_folder(None, required=True) if config.options.checkpoints else None
        self._held = contextlib.ExitStack()
        if self.log_dir:
            self._held.enter_context(guarding([self.log_dir]))
            self._held.callback(shutil.rmtree, self.log_dir, ignore_errors=True)
        self.site = Site(range(len(env_fns)))
        self.links = [DirectLink(env_fns, config.batch_size is not None)]
        self.waiter = Waiter(spin=False)

    def new_segment(self, size: int) -> Segment:
        return Segment(None, size)

    def close(self, timeout: float | None = None) -> None:
        self._held.close()
        self.links[0].close()
