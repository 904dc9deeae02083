"""What a worker may ask of its slice, and what it gives the slice to work with."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from gymnasium.vector import AutoresetMode

from vecenv.shm.channel import Words
from vecenv.shm.messages import Build, Call, Reply, Reset
from vecenv.shm.writer import ResultWriter
from vecenv.slices.generators import Generators


class Outbox:
    """Gathers what a slice has to tell the parent, besides its results."""

    def __init__(self, send_ahead: Callable[[Reply], None]) -> None:
        self.send_ahead = send_ahead
        """Sends a reply now, in the middle of a command, so that a crash cannot lose it."""
        self.reply: Reply | None = None
        """Goes out with the next results. It is None while there is nothing to report."""
        self.started: list[Any] = []
        """The envs that were built or first reset since then. They may own new files."""

    def open(self) -> Reply:
        """The reply to add to, which is made if there is none yet."""
        if self.reply is None:
            self.reply = Reply()
        return self.reply

    def note_started(self, env: Any) -> None:
        self.open()
        self.started.append(env)


class Context(NamedTuple):
    ids: range
    """The slice's envs, by their index in the whole batch."""
    job: Build
    factories: Sequence[Callable]
    in_worker: bool
    """False in the caller's own process."""
    words: Words
    """The worker's status words. Each call into an env is first noted in `words[ACTIVITY]`."""
    outbox: Outbox
    generators: Generators


class Slice(Protocol):
    """No method raises an env's exception. It goes to the outbox, and the other envs carry on."""

    def build(self) -> None:
        """Build the envs, and report their spaces."""

    def attach(self, out: ResultWriter, mode: AutoresetMode) -> None:
        """From now on, results are written to `out`."""

    def reset(self, arguments: Reset) -> None:
        """Reset the envs in `arguments`, and write their first observations."""

    def repeat(self, ids: Iterable[int]) -> None:
        """Write the last observations again, for the envs that a partial reset leaves alone."""

    def step(self, ids: Sequence[int], actions: Sequence[Any]) -> None:
        """Step these envs, whose ids ascend, or autoreset those that are due for it."""

    def step_timed(self, ids: Sequence[int], actions: Sequence[Any]) -> None:
        """`step`, noting what each env takes."""

    def call(self, message: Call) -> None:
        """Run each env's function, and put what it returns in the outbox."""

    def save(self, message: Call) -> None:
        """Each env returns its part of a checkpoint, and goes on as if it had not been asked."""

    def load(self, message: Call) -> None:
        """Check a checkpoint or, next, load it. A reset with `RESUMED` then writes the results."""

    def close(self, stuck: int | None = None) -> None:
        """Close every env, and last the one that was stuck."""
