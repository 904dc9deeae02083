"""What the parent and a worker put in the side channel."""

import dataclasses
from typing import Any, Literal, NamedTuple

from gymnasium import spaces

from vecenv.isolation.randomness import Randomness
from vecenv.mirror.store import Recipe as Recipe
from vecenv.pickling import Sealed
from vecenv.shm.buffers import Plan
from vecenv.shm.failures import Failure
from vecenv.shm.restarts import Restart
from vecenv.shm.rollouts import Regions
from vecenv.shm.segment import Segment
from vecenv.shm.writer import Overflow


class Build(NamedTuple):
    """All that a worker needs in order to build its envs."""

    recipe: Recipe
    all_spaces: bool
    """Whether to report every env's spaces, and not only those that differ from the first's."""
    restarts: int
    """How many restarts this worker has had. After any, its envs have lost their episodes."""
    max_restarts: int
    pause: float
    """The seconds to wait before building."""
    seeds: dict[int, int]
    """The last seed that each env was given."""
    settings: dict[int, dict[str, Sealed]]
    """The `set_attr` calls that each env has had, by name."""
    record_dir: str | None
    log_dir: str | None
    hosted: bool
    """Whether the factory builds one `VectorEnv` for the whole slice."""
    fast: bool
    checkpoints: bool
    randomness: Randomness | None
    """None in the caller's process, whose own generators the envs use."""
    watch: bool
    """Whether to look for signs that the envs cannot share a process."""
    envs_on_machine: int
    rollout_file: str | None = None
    """For a collector: the path of the worker's `RolloutFile`."""


class Attach(NamedTuple):
    """Where the shared arrays are."""

    plan: Plan
    dense: Segment | str
    """A segment's name, or within one process the segment."""
    sparse: Segment | str
    opaque: dict[int, Sealed]
    """For a replacement: the parts of each env's last observation that fit no array."""


class Step(NamedTuple):
    """What the shared arrays cannot say about a step. Most steps have no message."""

    envs: list[int] | None
    """The envs to step, in a command that is sent again after a restart."""
    actions: dict[int, dict[int, Sealed]] | None
    """The actions that don't fit their slots, by leaf of the action space and then by env."""


Reset = dict[int, tuple[int | None, Sealed | None]]
"""The seed and options of each env to reset, by ascending id."""

RESUMED: Sealed = b""
"""In place of a reset's options: the env was just loaded, and is only to write its results."""

Purpose = Literal["call", "item", "rollout", "save", "check", "load"]


class Call(NamedTuple):
    """Work to run on single envs, between their steps."""

    calls: dict[int, Sealed]
    """For each env, a function of an env and its further arguments."""
    setting: str | None
    """The name under which a rebuilt env is to get this call again."""
    purpose: Purpose = "call"
    """An "item" is a call that is part of a `map`. In a "rollout", every env has the same function
    of a `Stepper` and a ticket, which its worker runs once. Otherwise `calls` holds each env's part
    in saving or loading a checkpoint."""
    number: int = 0
    """What tells an item from all others, or how many steps a rollout has."""


class Report(NamedTuple):
    """What a worker found out by building its envs."""

    spaces: dict[int, tuple[spaces.Space, spaces.Space]]
    """Observation and action spaces, by env."""
    metadata: dict[str, Any]
    render_mode: str | None
    names: dict[int, str]


@dataclasses.dataclass
class Reply:
    """What a worker has to report besides the shared arrays. Most steps have no such message."""

    overflow: Overflow | None = None
    failures: list[Failure] = dataclasses.field(default_factory=list)
    recovered: list[tuple[int, Restart, Failure]] = dataclasses.field(default_factory=list)
    """Failures after which the env is rebuilt, each with its worker's count of restarts."""
    unrecorded: str = ""
    """Why a log or a recording could not be written."""
    returns: dict[int, Sealed] = dataclasses.field(default_factory=dict)
    regions: Regions | None = None
    """Where the arrays of a finished rollout lie in the worker's `RolloutFile`."""
    report: Sealed | None = None
    kind: str | None = None
    """How the slice is stepped, if that may have changed."""
    reason: str = ""
    """Why the slice is not batched, if `kind` is "plain"."""
    sign: str | None = None
    """A sign that the envs keep state in their process, and so cannot share one."""
    leftovers: list[str] = dataclasses.field(default_factory=list)
    """Files that the envs have made, for the parent to remove should the worker die."""
