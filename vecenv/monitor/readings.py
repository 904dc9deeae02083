"""The raw counters behind `stats()` and the stall warnings. All count up from the start."""

from typing import NamedTuple

import numpy as np


class WorkerReading(NamedTuple):
    pid: int
    """The caller's own with `num_workers=0`. It changes when a worker is replaced."""
    env_ids: range
    restarts: int
    busy_seconds: float
    """Time spent on finished resets and steps. A replacement starts again from 0."""
    operation: str
    """What it is doing now: "step", "reset", "idle" and so on."""
    env_id: int | None
    """The env that it is in now, if any."""
    progress: tuple[int, ...] | None
    """Changes whenever it moves on to another env or command. None with nothing to do."""
    served: int = 0
    """The commands that it has completed."""
    kind: str = "plain"
    reason: str = ""


class Readings(NamedTuple):
    """Resets are all timed. Steps are sampled, about every 20 ms, so slow ones are all timed too.

    Where a slice is stepped as a whole, each env is given an equal share of the time.
    """

    seconds: float
    """Since the envs were ready."""
    engine_seconds: float
    """Of those, how many the caller has spent waiting for the envs. The rest were its own."""
    step_seconds: np.ndarray
    timed_steps: np.ndarray
    reset_seconds: np.ndarray
    resets: np.ndarray
    workers: list[WorkerReading]
    steps: int
    """Env steps submitted so far."""
