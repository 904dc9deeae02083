"""The parent's end of the channels to its worker processes. `shm/channel.py` has the protocol.

An exception may break in anywhere here. So counts that belong together change in one assignment
with no call in it: Python runs signal handlers only at calls and loops.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from vecenv.engine.link import Absorb, Command, Link
from vecenv.engine.ownership import Slots
from vecenv.engine.protocol import Submission
from vecenv.shm import channel as ch
from vecenv.shm.board import REPORTED_TICKET, STEP_BANK, STEP_TICKET
from vecenv.shm.channel import COMMAND, REPLY
from vecenv.shm.waiting import Waiter
from vecenv.system.semaphores import finish_posts, pending_posts

# What a `Broadcast` knows of the links without asking each.
_UNKNOWN, _ALL_IDLE, _ALL_STEPPING = range(3)


class Broadcast:
    """Posts a step of all envs to all links at once, and takes their answers at once.

    Such a step needs no ring entries, so it can be counted here, once, and each link adds these
    counts to its own. A link can therefore take its reply by itself at any time, as it must if a
    worker is slow, dead or has something to report. Counting in each link costs a quarter of the
    speed with trivial envs.
    """

    def __init__(self, waiter: Waiter) -> None:
        self.board: ch.Words = []
        """The board's words, while there are shared arrays."""
        self.sent = self.answered = 0
        self.latest = Submission("step", 0)
        self.state = _UNKNOWN
        """A link sets this to `_UNKNOWN` before it changes its own counts."""
        self.unposted: Iterator[None] = iter(())
        """The tokens of the latest command, whether it went to one link or to all."""
        self.wait = waiter.wait
        self._releases: list[Callable[[], None]] = []

    def post(self, links: list[ProcessLink], step: Submission) -> bool:
        """Send the step, unless it was sent. Returns False, having sent nothing, if a link is busy.

        The board holds the arguments of only one step, which is why all links must be idle.
        """
        if step is not self.latest:
            if self.state != _ALL_IDLE:
                if any(k.answered != k.sent or k.ticket == step.ticket for k in links):
                    return False
                self._releases = [link.channel.post_go for link in links]
            self.board[STEP_TICKET], self.board[STEP_BANK] = step.ticket, step.bank
            changes = self.sent + 1, step, pending_posts(self._releases), _ALL_STEPPING
            self.sent, self.latest, self.unposted, self.state = changes
        finish_posts(self.unposted)
        return True

    def receive(self, links: list[ProcessLink], slots: Slots, timeout: float) -> bool:
        """Wait a while for the step. Returns False if the links must be asked one by one."""
        if self.state != _ALL_STEPPING:
            return self.state == _ALL_IDLE
        answered, step = self.answered, self.latest
        for link in links:
            done, read = link.done, link.own_replies + answered
            if not (done.count() > read or self.wait(done, read, timeout)):
                return False
        if self.board[REPORTED_TICKET] == step.ticket:
            return False
        if step.envs is not None:
            slots.arrived_together[slots.all_envs] = step.ticket
        self.answered, self.state = answered + 1, _ALL_IDLE
        return True

    def disconnect(self, links: list[ProcessLink]) -> None:
        """Let the shared memory go, once the workers have ended."""
        self.state, self.board, self._releases, self.unposted = _UNKNOWN, [], [], iter(())
        for link in links:
            if vars(link).pop("channel", None):
                link.words = list(link.words)


class ProcessLink(Link):
    """The link to one worker process."""

    def __init__(
        self, index: int, envs: range, cpus: tuple[int, ...] | None, broadcast: Broadcast
    ) -> None:
        super().__init__(index, envs, cpus)
        self._broadcast = broadcast

    def connect(self, channel: ch.Channel, pid: int) -> None:
        """Start with a new worker, for which all counts are zero."""
        broadcast = self._broadcast
        broadcast.state = _UNKNOWN
        self.channel, self.pid = channel, pid
        self.words, self.done = channel.words, channel.done
        self.words[ch.INDEX] = self.index
        self._own_sent = -broadcast.sent
        self._own_answered = self.own_replies = -broadcast.answered
        self.ticket = 0
        """The ticket of the latest command that was posted to this link alone."""
        self.finished = 0
        """Envs whose results came in pieces, to set against the worker's own count."""
        self._finished_in_command = 0
        self._commands: dict[int, Command] = {}
        """The unanswered commands by their number, less any step that was broadcast."""

    @property
    def sent(self) -> int:
        """How many commands were posted to the worker."""
        return self._own_sent + self._broadcast.sent

    @property
    def answered(self) -> int:
        """Of how many commands the last reply was read."""
        return self._own_answered + self._broadcast.answered

    @property
    def replies_read(self) -> int:
        return self.own_replies + self._broadcast.answered

    def post(self, command: Command) -> None:
        broadcast = self._broadcast
        finish_posts(broadcast.unposted)  # In case an exception cut the last command short.
        operation, ticket, bank, envs, message = command
        if ticket == self.ticket and ticket:
            return
        broadcast.state = _UNKNOWN
        channel, number = self.channel, self.sent
        offset = length = 0
        if message is not None:
            offset, length = channel.to_worker.put(message, number, self.answered)
        at = channel.commands_at + number % channel.capacity * COMMAND.size
        entry = operation, ticket, bank, envs is not None, offset, length, self.replies_read
        COMMAND.pack_into(channel.buffer, at, number + 1, *entry)
        self._commands[number] = command
        token = pending_posts((channel.post_go,))
        self._own_sent, self.ticket, broadcast.unposted = self._own_sent + 1, ticket, token
        finish_posts(token)

    def receive(self, absorb: Absorb, timeout: float) -> bool:
        if self.answered != self.sent and self._broadcast.wait(
            self.done, self.replies_read, timeout
        ):
            self._take_reply(absorb)
        return self.answered == self.sent

    def drain(self, absorb: Absorb) -> None:
        while self.done.count() > self.own_replies + self._broadcast.answered:
            self._take_reply(absorb)

    def _take_reply(self, absorb: Absorb) -> None:
        """Pass the next reply to `absorb`. Its token must have been counted."""
        self._broadcast.state = _UNKNOWN
        channel, number, read = self.channel, self.answered, self.replies_read
        at = channel.replies_at + read % channel.capacity * REPLY.size
        entry, start, stop, last, offset, length, when = REPLY.unpack_from(channel.buffer, at)
        if entry != read + 1:  # The token stands alone.
            start, stop, last, length = 0, 0, True, 0
        reply = channel.to_parent.get(offset, length) if length else None
        absorb(self, self._command(number), reply, start, stop, last, when)
        finished = self.finished + stop - start, 0 if last else stop or self._finished_in_command
        counts = self.own_replies + 1, self._own_answered + last, *finished
        self.own_replies, self._own_answered, self.finished, self._finished_in_command = counts
        if last:
            self._commands.pop(number, None)

    def _command(self, number: int) -> Command:
        step = self._broadcast.latest
        return self._commands.get(number) or Command(ch.STEP, step.ticket, step.bank)

    def progress(self) -> tuple[int, int, int] | None:
        words = self.words
        served = words[ch.SERVED]
        moves = words[ch.REPLIED] + words[ch.STEPS]
        return None if served == self.sent else (served, moves, words[ch.ACTIVITY])

    def unanswered(self) -> list[Command]:
        """The commands in flight, less the envs whose results have come."""
        commands = [self._command(number) for number in range(self.answered, self.sent)]
        if commands and commands[0].envs is not None:
            commands[0] = commands[0]._replace(envs=commands[0].envs[self._finished_in_command :])
        return commands

    def has_room(self) -> bool:
        """Whether the rings can take a reset of every env, and then a step of each."""
        replies = 0
        for command in self.unanswered():
            size = len(self.envs if command.envs is None else command.envs)
            replies += {ch.STEP: 2 * size, ch.RESET: size}.get(command.operation, 1)
        return replies + 3 * len(self.envs) + 8 < self.channel.capacity
