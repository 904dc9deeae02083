"""A worker process's end of its channel: it reads each command, has it run, and sends replies."""

from time import perf_counter

from vecenv.shm import channel as ch
from vecenv.shm.board import REPORTED_TICKET, STEP_BANK, STEP_TICKET
from vecenv.shm.channel import CLOSE, COMMAND, REPLIED, REPLY, RESET, SERVED, STEP
from vecenv.shm.gate import return_permit, take_permit
from vecenv.shm.messages import Reply
from vecenv.system.semaphores import fence
from vecenv.workers.runner import Runner
from vecenv.workers.script import Script
from vecenv.workers.settings import Handles, WorkerSettings


class Server:
    """The counterpart of the parent's `ProcessLink`."""

    def __init__(
        self, channel: ch.Channel, settings: WorkerSettings, handles: Handles, script: Script | None
    ) -> None:
        self.runner = Runner(settings.envs, channel.words, self._send, script, settings)
        self._channel, self._words = channel, channel.words
        self._wake, self._gate = handles.wake, handles.gate
        self._board: ch.Words = []
        self._replies_read = 0
        """How many replies the parent had read when it posted the current command."""
        self._broadcast_ticket = 0
        """The current command's ticket if it had no entry in the ring, and otherwise 0."""
        self._woke_for = 0
        """The total of results at which this worker last woke the parent."""

    def serve(self) -> bool:
        """Run the next command, whose token has been counted. Returns False when told to close."""
        channel, words = self._channel, self._words
        number = words[SERVED]
        if channel.command_numbers[number % channel.capacity] == number + 1:
            at = channel.commands_at + number % channel.capacity * COMMAND.size
            entry = COMMAND.unpack_from(channel.buffer, at)
            _, operation, ticket, bank, in_pieces, offset, length, self._replies_read = entry
            message = channel.to_worker.get(offset, length) if length else None
            self._broadcast_ticket = 0
        else:  # The parent broadcasts a step only when it has read all the replies so far.
            board = self._board = self._board or self.runner.buffers.board.words
            operation, in_pieces, message, self._replies_read = STEP, False, None, words[REPLIED]
            ticket, bank = board[STEP_TICKET], board[STEP_BANK]
            self._broadcast_ticket = ticket
        if self._replies_read > channel.to_parent.trim_after:
            channel.to_parent.trim(self._replies_read)
        if self._gate is not None and operation in (STEP, RESET):
            take_permit(self._gate, words)
            self.runner.run(operation, ticket, bank, in_pieces, message)
            return_permit(self._gate, words)
        elif operation == STEP:
            self.runner.step(ticket, bank, in_pieces, message)
        elif operation != CLOSE:
            self.runner.run(operation, ticket, bank, in_pieces, message)
        return operation != CLOSE

    def _send(self, reply: Reply | None, start: int, stop: int, last: bool) -> None:
        words = self._words
        if reply is not None or stop:
            self._write_entry(reply, start, stop, last)
        self._channel.post_done()
        # Only after the token, or a worker that was stopped here would seem to owe nothing.
        words[REPLIED], words[SERVED] = words[REPLIED] + 1, words[SERVED] + last
        if stop:
            self._count_finished(stop - start)

    def _write_entry(self, reply: Reply | None, start: int, stop: int, last: bool) -> None:
        channel, number = self._channel, self._words[REPLIED]
        offset = length = 0
        if reply is not None:
            offset, length = channel.to_parent.put(reply, number, self._replies_read)
        at = channel.replies_at + number % channel.capacity * REPLY.size
        entry = number + 1, start, stop, last, offset, length, perf_counter()
        REPLY.pack_into(channel.buffer, at, *entry)
        if self._broadcast_ticket:
            self._board[REPORTED_TICKET] = self._broadcast_ticket

    def _count_finished(self, count: int) -> None:
        """Wake the parent, if this many more results complete the batch that it is waiting for."""
        words, board = self._words, self.runner.buffers.board
        words[ch.FINISHED] += count
        board.post(words[ch.INDEX], words[ch.FINISHED])
        fence()  # Of two workers, one sees the other's count.
        if (target := board.met()) and target != self._woke_for:
            self._woke_for = target
            self._wake.release()
