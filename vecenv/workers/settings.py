"""What a worker process is started with."""

from __future__ import annotations

from typing import Any, NamedTuple


class WorkerSettings(NamedTuple):
    envs: range
    cpus: tuple[int, ...] | None
    spin: bool
    threads: int
    nice: int | None
    environ: dict[str, str]
    cwd: str
    sys_path: list[str]
    handled_signals: frozenset[int]
    trainer: int
    """The pid of the process that steps the envs. A template may be the worker's parent."""


class Handles(NamedTuple):
    """What connects one worker process to its parent."""

    marker: str
    """Names the channel's segment, and marks the worker's descendants."""
    go: Any
    done: Any
    wake: Any
    gate: Any
    to_worker: str
    to_parent: str
    stack: str
