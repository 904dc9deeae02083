"""`num_workers=0`: the same worker, run in the caller's process as each command is sent."""

import contextlib
import os
import shutil
from collections.abc import Callable, Sequence
from multiprocessing.process import BaseProcess
from typing import Any

from vecenv.engine.guardian import guarding
from vecenv.engine.link import Link
from vecenv.engine.lockstep import Lockstep
from vecenv.engine.placement import Site
from vecenv.shm import channel as ch
from vecenv.shm.mailbox import LocalMailbox
from vecenv.shm.messages import Recipe
from vecenv.shm.segment import Segment
from vecenv.storage import log
from vecenv.workers.script import Script
from vecenv.workers.server import Worker


class _Semaphore:
    """Never waits. It stands in for its `Tokens` too."""

    def __init__(self, run: Callable[[], Any] = int) -> None:
        self.acquire = self.release = self.count = run

    def block(self, timeout: float | None) -> None:
        pass


class InProcess:
    """Stands in for `Processes`. An env that crashes or hangs takes the caller with it."""

    lockstep: Lockstep
    """The dispatcher's."""
    spin = False
    wakes = _Semaphore()
    recipe = Recipe({}, {})
    processes: Sequence[BaseProcess] = ()

    def __init__(self, env_fns: Sequence[Callable], checkpoints: bool) -> None:
        self.log_dir = log.new_folder(None, required=True) if checkpoints else None
        self._held = contextlib.ExitStack()
        if self.log_dir:
            self._held.enter_context(guarding([self.log_dir]))
            self._held.callback(shutil.rmtree, self.log_dir, ignore_errors=True)
        self.site = Site(range(len(env_fns)))
        self.links = [Link(0, self.site.envs)]
        self._env_fns = env_fns
        self._worker: Worker | None = None

    def start(self) -> None:
        (link,) = self.links
        size = len(link.envs)
        semaphores: Any = _Semaphore(self._serve), _Semaphore()
        segment = Segment(None, ch.channel_bytes(size))
        channel = ch.Channel(segment, size, semaphores, (LocalMailbox(), LocalMailbox()))
        channel.done.count = self._serve  # In case an exception kept `go` from doing so.
        link.connect(channel, os.getpid())
        self._worker = Worker(channel, link.envs, Script(self._env_fns))

    def _serve(self) -> int:
        """Run the commands that are waiting, and return the number of replies so far."""
        assert self._worker is not None
        (link,) = self.links
        words = link.words
        while (number := words[ch.SERVED]) != self.lockstep.sent_to(link):
            try:
                self._worker.serve()
            except BaseException:
                # Ctrl-C broke into the envs. None of the command's results can be trusted.
                if words[ch.SERVED] == number:
                    self.lockstep.hand_back()
                    command = link.unanswered()[number - link.answered]
                    envs = link.envs if command.envs is None else command.envs.tolist()
                    self._worker.abandon(envs, command.in_pieces, command.ticket)
                raise
        return words[ch.REPLIED]

    def wake(self) -> None:
        """Nothing ever waits."""

    def new_segment(self, size: int) -> Segment:
        return Segment(None, size)

    def close(self, timeout: float | None = None) -> None:
        worker, self._worker = self._worker, None
        self._held.close()
        if worker is not None:
            worker.close()
