"""The parent's end of a channel. An exception may land anywhere here: each step can be repeated."""

from collections.abc import Callable, Iterator
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np

from vecenv.monitor.readings import WorkerReading
from vecenv.shm import channel as ch
from vecenv.shm.channel import COMMAND, REPLIED, REPLY, SERVED
from vecenv.shm.mailbox import NOTHING
from vecenv.shm.messages import Reply

_SILENCE = 0, 0, True, *NOTHING, 0.0  # The reply for which a bare token stands.


class Command(NamedTuple):
    operation: int
    ticket: int = 0
    """That of its submission, or 0 if it sets a worker up or closes it."""
    bank: int = 0
    envs: np.ndarray | None = None
    """Those that it puts in a stream."""
    in_pieces: bool = False
    """Whether they are published as they finish, and not all at once."""
    message: Any = None


Absorb = Callable[["Link", Command, Reply | None, np.ndarray | None, float], None]
"""Takes in what a command has said, which of its stream's envs have finished, and when."""


class Link:
    """Lasts as long as the engine, through any replacements of its worker."""

    def __init__(self, index: int, envs: range, cpus: tuple[int, ...] | None = None) -> None:
        self.index, self.envs, self.cpus = index, envs, cpus
        self.restarts = 0
        self.kind, self.reason = "plain", "fast=False"  # Any other slice reports its own.
        self.names: dict[int, str] = {}
        """Of its envs, for messages."""

    def connect(self, channel: ch.Channel, pid: int) -> None:
        self.channel, self.pid = channel, pid
        self.words = channel.words
        self.words[ch.INDEX] = self.index
        self.done = channel.done
        self.sent = 0
        self.answered = 0
        """Commands whose last reply was read."""
        self.finished = 0
        """Envs whose results came in pieces, to set against the worker's count."""
        self._position = 0  # How many of the current command's envs those include.
        self.seen = 0
        """Replies read."""
        self.ticket = 0
        """That of the latest command."""
        self._bare = -1  # The number of the usual step that was last handed to this link.
        self._token: Iterator[None] = iter(())
        """Posts the latest command's token, once, however often it is asked to."""
        self._log: dict[int, Command] = {}

    def disconnect(self) -> None:
        """Let the channel's memory go."""
        if vars(self).pop("channel", None):
            self.words = list(self.words)

    @property
    def busy(self) -> bool:
        return self.answered != self.sent

    def post(self, command: Command) -> None:
        """Send a command, unless its submission has reached this worker already."""
        next(self._token, None)  # Finish a post that an exception cut short.
        operation, ticket, bank, _, in_pieces, message = command
        if ticket == self.ticket and ticket:
            return
        channel, number = self.channel, self.sent
        offset, length = NOTHING
        if message is not None:
            offset, length = channel.to_worker.put(message, number, self.answered)
        at = channel.commands_at + number % channel.capacity * COMMAND.size
        entry = number + 1, operation, bank, ticket, in_pieces, offset, length, self.seen
        COMMAND.pack_into(channel.buffer, at, *entry)
        self._log[number] = command
        token = starmap(channel.post_go, ((),))
        # One statement with no call in it, which a signal handler cannot come between.
        self.sent, self.ticket, self._token = number + 1, ticket, token
        next(token)

    def skip_to(self, seen: int, answered: int, in_flight: Command | None) -> None:
        """Take over after a run of usual steps."""
        self.seen, self.answered, self.sent = seen, answered, answered + (in_flight is not None)
        if in_flight is not None:
            self._log[answered], self._bare = in_flight, answered

    def drain(self, absorb: Absorb) -> None:
        """Pass every reply that has come to `absorb`."""
        while self.answered != self.sent and self.done.count() > self.seen:
            self.take(absorb)

    def take(self, absorb: Absorb) -> None:
        """Pass the next reply to `absorb`. Its token must have been counted."""
        channel, seen, number = self.channel, self.seen, self.answered
        command = self._log[number]
        if number == self._bare and self.words[ch.REPLY_TICKET] != command.ticket:
            start, stop, last, offset, length, when = _SILENCE
        else:
            at = channel.replies_at + seen % channel.capacity * REPLY.size
            start, stop, last, offset, length, when = REPLY.unpack_from(channel.buffer, at)
        reply = channel.to_parent.get(offset, length) if length else None
        if command.in_pieces and command.envs is not None:
            absorb(self, command, reply, command.envs[start:stop], when)
        else:
            absorb(self, command, reply, command.envs if last else None, 0.0)
        position, finished = 0 if last else stop or self._position, self.finished + stop - start
        state = seen + 1, number + last, position, finished
        self.seen, self.answered, self._position, self.finished = state
        if last:
            del self._log[number]

    def unanswered(self) -> list[Command]:
        """The commands in flight, less the envs whose results have come."""
        commands = [self._log[number] for number in range(self.answered, self.sent)]
        if commands and commands[0].envs is not None:
            commands[0] = commands[0]._replace(envs=commands[0].envs[self._position :])
        return commands

    def has_room(self) -> bool:
        """Whether the rings can take a reset of every env, and then a step of each."""
        replies = 0
        for operation, _, _, envs, _, _ in self.unanswered():
            size = len(self.envs if envs is None else envs)
            replies += {ch.STEP: 2 * size, ch.RESET: size}.get(operation, 1)
        return replies + 3 * len(self.envs) + 8 < self.channel.capacity

    def reading(self, sent: int) -> WorkerReading:
        words = self.words
        progress = (words[SERVED], words[REPLIED], words[ch.ACTIVITY])
        operation, env = ch.read_activity(progress[2])
        return WorkerReading(
            self.pid,
            self.envs,
            self.restarts,
            words[ch.BUSY_NS] / 1e9,
            ch.OPERATION_NAMES[operation],
            env,
            None if progress[0] == sent else progress,
            progress[0],
            self.kind,
            self.reason,
        )
