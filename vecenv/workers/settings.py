"""What a worker process is started with."""

from __future__ import annotations

from typing import NamedTuple

from vecenv.system.deleted import Semaphore


class WorkerSettings(NamedTuple):
    """The part of a worker's start that is the same for its replacements."""

    envs: range
    cpus: tuple[int, ...] | None
    spin: bool
    """Whether the worker may spin for a command before it blocks."""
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
    go: Semaphore
    done: Semaphore
    wake: Semaphore
    """Posted when a pool's batch is complete. All workers share it."""
    gate: Semaphore | None
    """The permits of `max_concurrency`. All workers share it."""
    to_worker: str
    """The path of the mailbox for commands. `to_parent` is that for replies."""
    to_parent: str
    stack: str
    """The path of the file to which the worker's stack is dumped."""
