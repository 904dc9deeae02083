"""The parent's connection to one worker: it posts commands, and takes in their replies."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from vecenv.monitor.readings import WorkerReading
from vecenv.shm import channel as ch
from vecenv.shm.messages import Reply


class Command(NamedTuple):
    """One worker's part of a submission, or an order to set itself up or to close."""

    operation: int
    ticket: int = 0
    """The submission's ticket, or 0 where there is no submission."""
    bank: int = 0
    """Which bank of shared arrays takes the observations."""
    envs: np.ndarray | None = None
    """The envs whose results are wanted in pieces, as they finish. None for one reply in all."""
    message: Any = None
    """The operation's type from `shm/messages.py`, if there is anything to say."""


Absorb = Callable[["Link", Command, Reply | None, int, int, bool, float], None]
"""Takes in one reply. See `Replies.absorb`, which may be given the same reply twice."""


class Link(abc.ABC):
    """What the parent knows of a worker. A link outlasts any replacements of its worker.

    An exception may break into any method, which can then be called again.
    """

    pid: int
    words: ch.Words

    def __init__(self, index: int, envs: range, cpus: tuple[int, ...] | None = None) -> None:
        self.index, self.envs, self.cpus = index, envs, cpus
        self.restarts = 0
        self.kind, self.reason = "plain", "fast=False"  # Any other kind of slice reports its own.
        self.names: dict[int, str] = {}
        """The name of each env, for error messages."""

    @abc.abstractmethod
    def post(self, command: Command) -> None:
        """Send a command, unless the command with its ticket was sent already."""

    @abc.abstractmethod
    def receive(self, absorb: Absorb, timeout: float) -> bool:
        """Wait a while for a reply, if one is owed. Returns whether all commands are answered."""

    @abc.abstractmethod
    def drain(self, absorb: Absorb) -> None:
        """Take in every reply that has come, without waiting."""

    @abc.abstractmethod
    def progress(self) -> tuple[int, int, int] | None:
        """A value that changes whenever the worker moves on, or None if it has nothing to do."""

    def reading(self) -> WorkerReading:
        """The worker's counters, for statistics and stall warnings."""
        operation, env = ch.read_activity(self.words[ch.ACTIVITY])
        return WorkerReading(
            self.pid,
            self.envs,
            self.restarts,
            self.words[ch.BUSY_NS] / 1e9,
            ch.OPERATION_NAMES[operation],
            env,
            self.progress(),
            self.words[ch.SERVED],
            self.kind,
            self.reason,
        )
