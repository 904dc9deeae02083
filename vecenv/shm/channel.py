"""The words and rings through which the parent and one worker talk.

Each command and each reply is followed by exactly one token, and the nth is read only by one who
has taken n tokens. That is what orders the reading of actions and results after their writing. The
words are for watching a worker and for waking the parent: they vouch for no other memory.

The *usual step*, of all envs with nothing in the side channel, is a bare token each way. Its places
in the rings are skipped, and the little that there is to say of it is on the board.
"""

import struct
from typing import Any, Protocol

from vecenv.shm.mailbox import Mailbox
from vecenv.shm.segment import CACHE_LINE, Segment
from vecenv.shm.widths import ENV_ID, WORD, WORD_FORMAT
from vecenv.system.semaphores import tokens_of

# Operations. Bare ints, since looking up an enum's member costs as much as a store.
IDLE, START, BUILD, ATTACH, RESET, STEP, CALL, CLOSE, WAITING = range(9)
OPERATION_NAMES = (
    "idle", "start", "construction", "start", "reset", "step", "call", "close", "idle",
)  # fmt: skip

_LINE = CACHE_LINE // WORD.itemsize
# Written by the parent.
INDEX = 0  # Which worker this is.
GATE_SHUT = 1  # 1 while max_concurrency's permits are being counted.
LOGGED = 2  # The count of restarts, as of the latest that the worker has told of.
# Written by the worker.
REPLIED = _LINE  # Replies sent.
SERVED = _LINE + 1  # Commands completed.
FINISHED = _LINE + 2  # Envs whose results were published in pieces.
BUSY_NS = _LINE + 3  # Time spent on resets and steps.
REPLY_TICKET = _LINE + 4  # The ticket of the latest usual step in which it used its ring.
# Written by the worker before each call into an env, and so kept on a line of their own.
ACTIVITY = 2 * _LINE  # See `activity`.
PERMIT = 2 * _LINE + 1  # Whether it has one of those permits. See gate.py.
TIMERS = 2 * _LINE + 2  # How many timers its envs have set, whose signals may end a wait.
_RINGS = 3 * CACHE_LINE

COMMAND = struct.Struct(8 * WORD_FORMAT)
"""Its number from 1, operation, bank, ticket, whether in pieces, a parcel, and the replies read."""
REPLY = struct.Struct(5 * WORD_FORMAT + "d")
"""Start and stop among the command's envs, whether it is done, a parcel, and the time."""

_ENV_BITS = 8 * ENV_ID.itemsize


def activity(operation: int, env: int = -1) -> int:
    """What a worker is doing, in one word, so that a crash cannot tear it. It grows with `env`."""
    return (operation << _ENV_BITS) + env + 1


def read_activity(word: int) -> tuple[int, int | None]:
    operation, env = divmod(word, 1 << _ENV_BITS)
    return operation, env - 1 if env else None


def steps_served(words: Any, num_envs: int) -> int:
    """About how many steps a worker has given each env, whether in pieces or all at once."""
    return words[FINISHED] // num_envs + max(0, words[SERVED] - words[FINISHED])


class Semaphore(Protocol):
    def acquire(self, block: bool = ..., timeout: float | None = ..., /) -> bool: ...

    def release(self) -> None: ...


def ring_capacity(num_envs: int) -> int:
    """Room for an abandoned step, a reset and a step, and for calls beside them.

    Each env may have a reply of its own, and in a step one more ahead of it, for an episode's end.
    """
    return 5 * num_envs + 64


def channel_bytes(num_envs: int) -> int:
    return _RINGS + ring_capacity(num_envs) * (COMMAND.size + REPLY.size)


class Channel:
    """Either end. Commands go out with `go`, and replies come back with `done`."""

    def __init__(
        self,
        segment: Segment,
        num_envs: int,
        semaphores: tuple[Semaphore, Semaphore],
        mailboxes: tuple[Mailbox, Mailbox],
    ) -> None:
        self.buffer = segment.memory.data
        self.words: Any = self.buffer[:_RINGS].cast(WORD_FORMAT)
        self.capacity = ring_capacity(num_envs)
        self.commands_at = _RINGS
        self.replies_at = _RINGS + self.capacity * COMMAND.size
        ring = self.buffer[self.commands_at : self.replies_at].cast(WORD_FORMAT)
        self.numbers = ring[:: COMMAND.size // WORD.itemsize]
        """That of each command in the ring. A usual step leaves an earlier one in its place."""
        go, done = semaphores
        self.post_go, self.go = go.release, tokens_of(go)
        self.post_done, self.done = done.release, tokens_of(done)
        self.to_worker, self.to_parent = mailboxes
