"""The shared memory and semaphores through which the parent and one worker talk.

The parent writes each command into one ring, and the worker each reply into another. Every entry
is followed by exactly one token on a semaphore, and the nth entry is read only after n tokens were
taken. That is what orders the reading of actions and results after their writing.

An entry that would say only the expected is left out, and its token stands alone. Each entry begins
with its number, counted from 1, so the reader can tell. A command that is left out is a step of all
the worker's envs, whose ticket and bank are on the board. A reply that is left out says that the
command is complete, with nothing to report.

The status *words* before the rings are for watching the worker. They vouch for no other memory.
"""

import struct

from vecenv.shm.mailbox import Mailbox
from vecenv.shm.segment import CACHE_LINE, Segment
from vecenv.shm.widths import ENV_ID, WORD, WORD_FORMAT
from vecenv.system.semaphores import Semaphore, tokens_of

# Operations. Bare ints, since looking up an enum's member costs as much as a store.
IDLE, START, BUILD, ATTACH, RESET, STEP, CALL, CLOSE, WAITING, POLICY = range(10)
OPERATION_NAMES = (
    "idle", "start", "construction", "start", "reset", "step", "call", "close", "idle", "policy",
)  # fmt: skip

Words = memoryview | list[int]
"""A worker's status words, indexed by the names below. A list where no other process reads them."""

_LINE = CACHE_LINE // WORD.itemsize
# Written by the parent.
INDEX = 0  # Which worker this is.
GATE_SHUT = 1  # 1 while max_concurrency's permits are being counted.
LOGGED = 2  # The worker's count of restarts, as of the latest one that the parent has logged.
CLOSING = 3  # 1 once the worker is to close, so that it leaves a rollout.
# Written by the worker.
REPLIED = _LINE  # Replies sent.
SERVED = _LINE + 1  # Commands completed.
FINISHED = _LINE + 2  # Envs whose results were published in pieces.
BUSY_NS = _LINE + 3  # Time spent on resets and steps.
STEPS = _LINE + 4  # Steps taken within rollouts.
# Written by the worker before each call into an env, and so kept on a cache line of their own.
ACTIVITY = 2 * _LINE  # See `activity`.
PERMIT = 2 * _LINE + 1  # Whether it holds one of max_concurrency's permits. See gate.py.
TIMERS = 2 * _LINE + 2  # How many timers its envs have set, whose signals may end a wait.
WORD_COUNT = 3 * _LINE

COMMAND = struct.Struct(8 * WORD_FORMAT)
"""The entry's number; the operation, ticket and bank; whether to reply in pieces; the offset and
length of a message in the mailbox; and how many replies the parent has read."""
REPLY = struct.Struct(6 * WORD_FORMAT + "d")
"""The entry's number; a piece's start and stop among the command's envs; whether this is the
command's last reply; the offset and length of a message in the mailbox; and the piece's time."""

_COMMANDS_AT = WORD_COUNT * WORD.itemsize
_ENV_BITS = 8 * ENV_ID.itemsize


def activity(operation: int, env: int = -1) -> int:
    """What a worker is doing, in one word, so that a crash cannot tear it. It grows with `env`."""
    return (operation << _ENV_BITS) + env + 1


def read_activity(word: int) -> tuple[int, int | None]:
    """The operation and the env, if any, that were given to `activity`."""
    operation, env = divmod(word, 1 << _ENV_BITS)
    return operation, env - 1 if env else None


def steps_served(words: Words, num_envs: int) -> int:
    """About how many steps a worker has given each env, in pieces, all at once or in rollouts."""
    return words[FINISHED] // num_envs + max(0, words[SERVED] - words[FINISHED]) + words[STEPS]


def ring_capacity(num_envs: int) -> int:
    """Room for an abandoned step, a reset and a step, and for calls beside them.

    Each env may have a reply of its own, and in a step one more ahead of it, for an episode's end.
    """
    return 5 * num_envs + 64


def channel_bytes(num_envs: int) -> int:
    """The size of the segment for a worker with this many envs."""
    return _COMMANDS_AT + ring_capacity(num_envs) * (COMMAND.size + REPLY.size)


class Channel:
    """Either end of a channel. Commands go out with `go`, and replies come back with `done`."""

    def __init__(
        self,
        segment: Segment,
        num_envs: int,
        semaphores: tuple[Semaphore, Semaphore],
        mailboxes: tuple[Mailbox, Mailbox],
    ) -> None:
        self.buffer = segment.memory.data
        self.words: Words = self.buffer[:_COMMANDS_AT].cast(WORD_FORMAT)
        self.capacity = ring_capacity(num_envs)
        self.commands_at = _COMMANDS_AT
        self.replies_at = _COMMANDS_AT + self.capacity * COMMAND.size
        commands = self.buffer[self.commands_at : self.replies_at].cast(WORD_FORMAT)
        self.command_numbers = commands[:: COMMAND.size // WORD.itemsize]
        go, done = semaphores
        self.post_go, self.go = go.release, tokens_of(go)
        self.post_done, self.done = done.release, tokens_of(done)
        self.to_worker, self.to_parent = mailboxes
