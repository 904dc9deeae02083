"""The raw counters behind `stats()` and the stall warnings. All count up from the start."""

from typing import NamedTuple

import numpy as np

from vecenv.system.usage import Usage, read_usage


class WorkerReading(NamedTuple):
    """One worker's counters, and what the worker is doing."""

    pid: int
    """The caller's pid with `num_workers=0`. It changes when the worker is replaced."""
    env_ids: range
    restarts: int
    busy_seconds: float
    """Time spent on finished resets and steps. A replacement starts again from 0."""
    operation: str
    """Such as "step", "reset" or "idle"."""
    env_id: int | None
    """The env that is running, or None if there is no single one."""
    progress: tuple[int, ...] | None
    """Changes whenever the worker moves on to another env or command. None with nothing to do."""
    served: int = 0
    """The number of commands that the worker has completed."""
    kind: str = "plain"
    reason: str = ""


class Readings(NamedTuple):
    """All the counters at one moment. Each array has an entry for each env.

    Every reset is timed. Steps are sampled about every 20 ms, so slow ones are all timed too. Envs
    that are stepped as a batch are each given an equal share of the batch's time.
    """

    seconds: float
    """Time since the envs were ready."""
    waited_seconds: float
    """The part of `seconds` in which the caller waited for the envs."""
    step_seconds: np.ndarray
    timed_steps: np.ndarray
    reset_seconds: np.ndarray
    resets: np.ndarray
    workers: list[WorkerReading]
    steps: int
    """Env steps submitted so far."""
    call_seconds: float = 0.0
    """The part of `waited_seconds` that went on `call`, `get_attr` and the like."""


class Spent(NamedTuple):
    """The time that a worker has spent so far, or between two moments."""

    seconds: float = 0.0
    """Time on the clock."""
    busy_seconds: float = 0.0
    """Time in resets and steps."""
    stepping_seconds: float = 0.0
    """Time in steps alone."""
    usage: Usage = Usage()
    """The operating system's account of the worker and its child processes."""

    def since(self, earlier: "Spent") -> "Spent":
        return Spent(
            self.seconds - earlier.seconds,
            self.busy_seconds - earlier.busy_seconds,
            self.stepping_seconds - earlier.stepping_seconds,
            self.usage.since(earlier.usage),
        )


def read_spent(readings: Readings) -> list[Spent]:
    """What each worker has spent so far. This scans the process table, which takes milliseconds."""
    usage = read_usage([worker.pid for worker in readings.workers])
    return [
        Spent(
            readings.seconds,
            worker.busy_seconds,
            worker.busy_seconds - float(readings.reset_seconds[rows(worker.env_ids)].sum()),
            usage[worker.pid],
        )
        for worker in readings.workers
    ]


def rows(env_ids: range) -> slice:
    """The entries of a range of envs in the arrays of `Readings`."""
    return slice(env_ids.start, env_ids.stop)
