"""The parent's end of a channel. Ctrl-C may land anywhere here: each step can be done again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from vecenv.shm.channel import (
    COMMAND,
    INDEX,
    PLAIN,
    PLAIN_BANK,
    REPLIED,
    REPLY,
    SEEN,
    SENT,
    SERVED,
    STEP,
    Channel,
)
from vecenv.shm.mailbox import NOTHING
from vecenv.shm.messages import Reply


class Command(NamedTuple):
    operation: int
    bank: int = 0
    ticket: int = 0
    """0 for a whole slice, published at once. Any other: `envs`, published as they finish."""
    envs: np.ndarray | None = None
    message: Any = None


class Link:
    """Lasts as long as the engine, through any replacements of its worker."""

    def __init__(self, index: int, envs: range) -> None:
        self.index = index
        self.envs = envs
        self.restarts = 0

    def connect(self, channel: Channel) -> None:
        self.channel = channel
        self.words = channel.words
        self.words[PLAIN], self.words[INDEX] = -1, self.index
        self.post_go, self.take_done = channel.post_go, channel.take_done
        self.answered = 0
        """Commands whose last reply was read."""
        self.finished = 0
        """Envs whose results were announced, to set against the worker's count."""
        self._position = 0  # How many of the current command's envs those include.
        self._seen = 0
        self._log: dict[int, Command] = {}

    @property
    def busy(self) -> bool:
        return self.answered != self.words[SENT]

    def post(self, command: Command) -> None:
        """Send a command, unless it is the one that was sent last."""
        channel, number = self.channel, self.words[SENT]
        if self._log.get(number - 1) is not command:
            operation, bank, ticket, _, message = command
            parcel = NOTHING
            if message is not None:
                parcel = channel.to_worker.put(message, number, self.answered)
            at = channel.commands_at + number % channel.capacity * COMMAND.size
            COMMAND.pack_into(channel.buffer, at, operation, bank, ticket, *parcel)
            self._log[number] = command
            if self.words[PLAIN] == number:  # Ctrl-C stopped that one short of being sent.
                self.words[PLAIN] = -1
            self.words[SENT] = number + 1
        self.post_go()

    def post_plain(self, bank: int) -> None:
        """Send a plain step, unless one is in flight."""
        words = self.words
        number = words[SENT]
        if not self.answered <= words[PLAIN] < number:
            words[PLAIN_BANK] = bank
            words[PLAIN] = number
            words[SENT] = number + 1
        self.post_go()

    def _command(self, number: int) -> Command:
        plain = number == self.words[PLAIN]
        return Command(STEP, self.words[PLAIN_BANK]) if plain else self._log[number]

    def take(self, absorb: Callable[[Link, Command, int, int, Reply | None, float], None]) -> bool:
        """Pass the next reply to `absorb`, if there is one."""
        channel, seen, served = self.channel, self._seen, self.words[SERVED]
        if seen == self.words[REPLIED]:
            if self.answered >= served:
                return False
            self.answered = served  # A plain step, with nothing to say.
            return True
        at = channel.replies_at + seen % channel.capacity * REPLY.size
        number, start, stop, last, offset, length, when = REPLY.unpack_from(channel.buffer, at)
        reply = channel.to_parent.get(offset, length) if length else None
        absorb(self, self._command(number), start, stop, reply, when)
        # One statement with no call in it, which a signal handler cannot come between.
        self._seen, self.answered, self._position, self.finished = (
            seen + 1, number + last, 0 if last else stop, self.finished + stop - start,
        )  # fmt: skip
        self.words[SEEN] = seen + 1
        if last:
            self._log.pop(number, None)
        return True

    def unanswered(self) -> list[Command]:
        """The commands in flight, less the envs whose results have come."""
        commands = [self._command(number) for number in range(self.answered, self.words[SENT])]
        if commands and commands[0].envs is not None:
            commands[0] = commands[0]._replace(envs=commands[0].envs[self._position :])
        return commands

    def has_room(self) -> bool:
        """Whether the rings can take a reset of every env, and then a step of each."""
        replies = sum(1 if c.envs is None else len(c.envs) for c in self.unanswered())
        return replies + 2 * len(self.envs) + 8 < self.channel.capacity
