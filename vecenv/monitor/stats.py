"""Where the time has gone: what `envs.stats()` returns."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from vecenv.monitor.readings import Readings, Spent, WorkerReading, read_spent

_SHOWN_ENVS = 16
_LEAST_COMMANDS = 100
_MARGIN = 1.1  # A loss of under a tenth is not worth giving up the workers' timeouts and restarts.


class WorkerStats(NamedTuple):
    """One worker's use of time and memory, with that of its envs' child processes.

    The shares `busy`, `waiting` and `idle` add up to 1.
    """

    pid: int
    env_ids: range
    busy: float
    """The share of the time spent computing resets and steps."""
    waiting: float
    """The share spent in resets and steps but not on a CPU: blocked, or kept from one."""
    idle: float
    """The share spent with no reset or step to do."""
    memory: int
    """Resident bytes."""
    restarts: int
    kind: str = "plain"
    """How its envs are stepped: "plain", "hosted", or batched as "mujoco", "atari" or "classic"."""
    reason: str = ""
    """Why `kind` is "plain", starting with the env or wrapper concerned, if there is one."""


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Stats:
    """Totals since the envs were ready. It prints as a table; `as_dict` is for a logger."""

    seconds: float
    caller: float
    """The share of the time that the caller spent in its own code."""
    step_seconds: np.ndarray
    """Each env's mean step time, from a sample of its steps. NaN until one has been timed."""
    reset_seconds: np.ndarray
    """Each env's mean reset time. NaN until it has been reset."""
    resets: np.ndarray
    workers: list[WorkerStats]
    advice: str = ""
    """A sentence that names `num_workers=0` if hand-overs cost more than the workers save."""

    def as_dict(self, per_env: bool = True) -> dict[str, float]:
        """Plain numbers, under keys such as "worker/0/busy". A time not yet known is left out."""
        flat = {"seconds": self.seconds, "caller": self.caller}
        for name in ("step_seconds", "reset_seconds"):
            times = getattr(self, name)
            if len(known := times[~np.isnan(times)]):
                flat |= {f"{name}/mean": float(known.mean()), f"{name}/max": float(known.max())}
            for env, seconds in enumerate(times.tolist() if per_env else ()):
                if not math.isnan(seconds):
                    flat[f"env/{env}/{name}"] = seconds
        for index, worker in enumerate(self.workers):
            for name in ("busy", "waiting", "idle", "memory", "restarts"):
                flat[f"worker/{index}/{name}"] = getattr(worker, name)
        return flat

    def __repr__(self) -> str:
        workers = [
            (
                index,
                w.pid,
                f"{w.env_ids[0]}-{w.env_ids[-1]}" if len(w.env_ids) > 1 else w.env_ids[0],
                *(f"{share:.0%}" for share in (w.busy, w.waiting, w.idle)),
                f"{w.memory / 2**20:,.0f} MiB",
                w.restarts,
                w.kind,
            )
            for index, w in enumerate(self.workers)
        ]
        count = len(self.step_seconds)
        slowest = np.argsort(-self.step_seconds, kind="stable")[:_SHOWN_ENVS]
        envs = [
            (env, _time(self.step_seconds[env]), _time(self.reset_seconds[env]), self.resets[env])
            for env in sorted(slowest)
        ]
        headings = ("worker", "pid", "envs", "busy", "waiting", "idle", "memory", "restarts")
        reasons = dict.fromkeys(f"\nplain path: {w.reason}" for w in self.workers if w.reason)
        return "\n\n".join(
            [
                f"{self.seconds:,.1f} s, {self.caller:.0%} of it in the caller"
                + (self.advice and f"\n{self.advice}"),
                table([(*headings, "path"), *workers]) + "".join(reasons),
                table([("env", "step", "reset", "resets"), *envs])
                + (f"\n(the {_SHOWN_ENVS} slowest of {count:,})" if count > _SHOWN_ENVS else ""),
            ]
        )


def summarise(readings: Readings, origins: Mapping[int, Spent]) -> Stats:
    """Turn the counters into `Stats`.

    `origins` has, by pid, what each worker had spent when its envs were ready.
    """
    workers = [
        _worker(worker, spent.since(origins.get(worker.pid, Spent())))
        for worker, spent in zip(readings.workers, read_spent(readings), strict=True)
    ]
    return Stats(
        readings.seconds,
        1 - _share(readings.waited_seconds, readings.seconds),
        _mean(readings.step_seconds, readings.timed_steps),
        _mean(readings.reset_seconds, readings.resets),
        np.array(readings.resets, np.int64),
        workers,
        _advise(readings),
    )


def _worker(worker: WorkerReading, spent: Spent) -> WorkerStats:
    working = _share(spent.busy_seconds, spent.seconds)
    busy = min(working, _share(spent.usage.cpu_seconds, spent.seconds))
    shares = busy, working - busy, 1 - working
    memory, path = spent.usage.memory, (worker.kind, worker.reason)
    return WorkerStats(worker.pid, worker.env_ids, *shares, memory, worker.restarts, *path)


def _advise(readings: Readings) -> str:
    """Name `num_workers=0` if the caller waited for longer than stepping every env would take."""
    workers = readings.workers
    # Envs that have crashed need their workers, and the first few steps tell little.
    if any(worker.restarts for worker in workers) or workers[0].served < _LEAST_COMMANDS:
        return ""
    waited = readings.waited_seconds - readings.call_seconds
    work = sum(worker.busy_seconds for worker in workers)
    if waited <= _MARGIN * work:
        return ""
    return (
        f"Hand-overs cost more than the workers save: the caller waited {_time(waited)} for "
        f"{_time(work)} of steps and resets. Try num_workers=0, which runs the envs in the caller."
    )


def _share(part: float, whole: float) -> float:
    return float(min(max(part / whole, 0.0), 1.0)) if whole > 0 else 0.0


def _mean(totals: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return np.divide(totals, counts, out=np.full(len(totals), np.nan), where=counts > 0)


def _time(seconds: float) -> str:
    if math.isnan(seconds):
        return "-"
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.1f} {unit}"


def table(rows: Sequence[Sequence[object]]) -> str:
    """Rows as plain text, aligned to the right, so that it reads the same in a log file."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)).rstrip() for row in cells)
