"""Runs of usual steps, in which the parent does nothing for a worker but post and take a token."""

import operator
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from vecenv.engine.link import Command, Link
from vecenv.engine.ownership import Slots
from vecenv.engine.protocol import Submission
from vecenv.shm.board import ANY_REPLY_TICKET, BANK, TICKET
from vecenv.shm.channel import STEP
from vecenv.shm.waiting import Waiter
from vecenv.system.semaphores import Tokens

_call: Callable[[Any], Any] = getattr(operator, "call", operator.methodcaller("__call__"))
_exhaust = deque[Any](maxlen=0).extend


class Lockstep:
    """Keeps one count for all the links, whose own stand still until `hand_back`.

    This is the links' work over again, unrolled. With cold caches, a link's bookkeeping costs
    about as much as waking its worker does. As in a link, an exception may land anywhere.
    """

    def __init__(self, links: list[Link], waiter: Waiter, slots: Slots) -> None:
        self.active = False
        self.words: Any = None
        """The board's, while there is one."""
        self._sent = self._answered = 0
        """Steps of this run."""
        self._links, self._wait, self._slots = links, waiter.wait, slots
        self._latest = Submission("step", 0)
        self._unposted: Iterator[None] = iter(())
        self._posts: list[Callable[[], None]] = []
        self._before: list[tuple[Tokens, int, int]] = []
        """Each link's `done`, `seen` and `sent` at the start of the run."""

    def post(self, submission: Submission) -> bool:
        """Send a usual step, unless a worker has other work."""
        if submission is not self._latest:
            if not ((self.active and self._answered == self._sent) or self._begin(submission)):
                return False
            words, unposted = self.words, map(_call, self._posts)
            words[TICKET], words[BANK] = submission.ticket, submission.bank
            self._sent, self._latest, self._unposted = self._sent + 1, submission, unposted
        _exhaust(self._unposted)
        return True

    def _begin(self, submission: Submission) -> bool:
        self.hand_back()
        links = self._links
        if any(link.busy or link.ticket == submission.ticket for link in links):
            return False
        self._before = [(link.done, link.seen, link.sent) for link in links]
        self._posts = [link.channel.post_go for link in links]
        self._sent, self._answered, self.active = 0, 0, True
        return True

    def finish(self, timeout: float) -> bool:
        """Wait for the step. False if a worker is slow, or has something to say."""
        earlier = self._sent - 1
        for done, seen, _ in self._before:
            if not (done.count() > seen + earlier or self._wait(done, seen + earlier, timeout)):
                return False
        if self.words[ANY_REPLY_TICKET] == (latest := self._latest).ticket:
            return False
        if latest.envs is not None:
            self._slots.all_arrived = latest.ticket
        self._answered = self._sent
        return True

    def sent_to(self, link: Link) -> int:
        """How many commands, in this run and before it."""
        return self._before[link.index][2] + self._sent if self.active else link.sent

    def hand_back(self) -> None:
        """Bring the links up to date. Whatever else uses them calls this first."""
        if not self.active:
            return
        _exhaust(self._unposted)
        latest, answered, in_flight = self._latest, self._answered, self._answered < self._sent
        for link, (_, seen, sent) in zip(self._links, self._before, strict=True):
            envs = None if latest.envs is None else np.array(link.envs)
            command = Command(STEP, latest.ticket, latest.bank, envs)
            link.skip_to(seen + answered, sent + answered, command if in_flight else None)
        self.active = False

    def release(self) -> None:
        """Let go of the shared memory and the semaphores, once the workers have ended."""
        self.active, self.words, self._posts, self._unposted = False, None, [], iter(())
        self._before = []
