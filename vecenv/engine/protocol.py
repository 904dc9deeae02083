"""What a front may ask of the thing that runs its envs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple, Protocol

import numpy as np

from vecenv.engine.description import Description
from vecenv.engine.ownership import Slots
from vecenv.monitor.stats import Stats
from vecenv.shm.results import Results

ResetArguments = Mapping[int, tuple[int | None, dict[str, Any] | None]]
"""The seed and options of each env to reset, by ascending id."""


class WorkerInfo(NamedTuple):
    """One entry of `envs.workers`."""

    pid: int
    cpus: tuple[int, ...] | None
    """None if it is not pinned."""
    env_ids: range
    kind: str
    """How it steps its slice."""
    restarts: int


class Engine(Protocol):
    """Work is submitted in one of two ways, and a front keeps to one.

    A *batch* covers all envs, and is collected whole. A *stream* covers any envs that the caller
    owns, and `slots` learns of each as it finishes. A reset supersedes whatever its envs have in
    flight. A refused submission changes nothing; one that Ctrl-C interrupts is made whole or not
    at all. Waits raise `WorkerCrashed` and `StepTimeout`, and so does every call after those.
    """

    description: Description
    slots: Slots
    pending: str | None
    """ "reset", "step" or "call", from a batch's submission until the front clears it."""

    @property
    def workers(self) -> list[WorkerInfo]: ...

    @property
    def processes(self) -> list[BaseProcess]: ...

    def reset(self, arguments: ResetArguments, stream: bool = False) -> None:
        """In a batch, the other envs repeat their last observation."""

    def step(self, actions: Any, envs: np.ndarray | None = None, together: bool = False) -> None:
        """Submit a batch or, with `envs`, to the stream.

        `together` says that `envs` are all the envs, and that none is wanted before the others.
        """

    def wait(self, timeout: float | None) -> bool:
        """Wait for the batch or call. False means that the time ran out."""

    def advance(self, missing: int, timeout: float | None) -> None:
        """Bring `slots` up to date. May return early, but not after `missing` more have come."""

    def collect(self, envs: np.ndarray | None = None) -> Results:
        """The results of the batch, or of these ready envs. This can be repeated.

        If any of the envs raised, this raises, ends the batch or hands those envs to the caller,
        and refuses to step them until they are reset.
        """

    def call(self, calls: Mapping[int, tuple[Callable, tuple]], setting: str | None = None) -> None:
        """Run `function(env, *arguments)` on each env, after what it has in flight.

        With `setting`, a rebuilt env gets the latest call of that name again.
        """

    def collect_call(self) -> dict[int, Any]:
        """What each env returned. If one raised, so does this, and the envs stay usable."""

    def stats(self) -> Stats:
        """Where the time has gone so far. This waits for nothing."""

    def close(self, timeout: float | None = None) -> None:
        """End the workers, giving their envs `timeout` seconds to close."""
