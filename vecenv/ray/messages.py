"""What the caller and a node say to each other. Env ids are those of the whole batch."""

from __future__ import annotations

import dataclasses
import pickle
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv.engine.protocol import WorkerInfo
from vecenv.errors import WorkerLost
from vecenv.monitor.stats import Stats
from vecenv.pickling import Sealed
from vecenv.ray.hosts import Surroundings
from vecenv.ray.request import Share
from vecenv.shm.failures import Failure
from vecenv.shm.messages import Recipe, Report
from vecenv.shm.records import Infos, Schema
from vecenv.shm.results import Final

Path = tuple[Any, ...]


class Relayed(NamedTuple):
    """A pickle that passes through the actor unopened, so that the actor imports nothing for it."""

    pickled: bytes

    def for_worker(self) -> Any:
        """An object that, pickled and unpickled, is the original."""
        return _Unpacking(self.pickled)


@dataclasses.dataclass
class _Unpacking:
    pickled: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.pickled,)


class Legacy(NamedTuple):
    """What a replacement needs to go on where a lost node stopped."""

    report: Report
    restarts: list[int]
    """Of each worker, this one included."""
    seeds: dict[int, int]
    settings: dict[int, dict[str, Sealed]]
    broken: set[int]
    arrays: list[np.ndarray]
    """The array leaves of the last good observations."""
    opaque: dict[int, Sealed]
    ended: np.ndarray


class Start(NamedTuple):
    share: Share
    node: str
    """Its name in messages."""
    recipe: Recipe
    kind: str
    surroundings: Surroundings
    autoreset_mode: AutoresetMode
    all_spaces: bool
    batch_size: int
    legacy: Legacy | None


class Reset(NamedTuple):
    ticket: int
    arguments: dict[int, tuple[int | None, Relayed | None]]
    stream: bool


class Step(NamedTuple):
    ticket: int
    envs: list[int] | None
    """None for a batch."""
    actions: Any
    together: bool


class Call(NamedTuple):
    ticket: int
    calls: dict[int, Relayed]
    setting: str | None


class AskStats(NamedTuple):
    pass


Command = Start | Reset | Step | Call | AskStats


class Parcel(NamedTuple):
    """Some envs' results. On the way, each group of infos has its schema's id for its schema."""

    envs: np.ndarray
    tickets: np.ndarray
    arrays: dict[Path, np.ndarray]
    opaque_paths: list[Path]
    opaque: dict[int, Sealed]
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    infos: Infos
    final: Final | None


@dataclasses.dataclass
class Reply:
    """Each message has one, and they are read in order. Most fields are set only on a change."""

    busy: bool = False
    """Whether more is to come, so that the node must be asked again."""
    parcel: Parcel | None = None
    schemas: list[Schema] = dataclasses.field(default_factory=list)
    failures: list[Failure] = dataclasses.field(default_factory=list)
    broken: set[int] | None = None
    """With a parcel, all the envs that have raised and not been reset since."""
    returns: tuple[int, dict[int, Sealed | Failure | WorkerLost]] | None = None
    """A call's ticket and results."""
    settings: dict[int, dict[str, Sealed]] = dataclasses.field(default_factory=dict)
    notices: list[str | Warning] = dataclasses.field(default_factory=list)
    """Lines for the caller's log, and warnings."""
    workers: list[WorkerInfo] | None = None
    reports: list[Report] | None = None
    stats: Stats | None = None
    fatal: Exception | list[Failure] | None = None
    """Why the node cannot go on. Failures are those of envs that could not be built."""
    traceback: str = ""
