"""What the caller and a node say to each other. Env ids and tickets are the caller's."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from vecenv.engine.ledger import Returned
from vecenv.engine.placement import Site
from vecenv.engine.protocol import EngineConfig, Kind, WorkerInfo
from vecenv.monitor.stats import Stats
from vecenv.pickling import Sealed
from vecenv.ray.hosts import Surroundings
from vecenv.shm.failures import Failure
from vecenv.shm.messages import Recipe, Report
from vecenv.shm.records import Infos, Schema
from vecenv.shm.results import Final, LastGood

Path = tuple[Any, ...]


class Handover(NamedTuple):
    """What a replacement needs to go on where a lost node stopped."""

    spaces: tuple[Space, Space]
    names: dict[int, str]
    restarts: list[int]
    """Of each worker, this one included."""
    seeds: dict[int, int]
    settings: dict[int, dict[str, Sealed]]
    last_good: LastGood


class Start(NamedTuple):
    site: Site
    config: EngineConfig
    recipe: Recipe
    surroundings: Surroundings
    handover: Handover | None


class Order(NamedTuple):
    """A node's part of a submission. Options and calls stay pickled until they reach a worker."""

    kind: Kind
    ticket: int
    envs: list[int] | None
    """Those that it puts in a stream."""
    content: Any
    """The actions, a `Reset` or a `Call`."""


class AskStats(NamedTuple):
    pass


class Parcel(NamedTuple):
    """Some envs' results. On the way, each group of infos has its schema's id for its schema, and
    other infos and final observations are pickled one by one."""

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
class Answer:
    """Each message has one, and they are read in order. Most fields are set only on a change."""

    busy: bool = False
    """Whether more is to come, so that the node must be asked again."""
    parcel: Parcel | None = None
    schemas: list[Schema] = dataclasses.field(default_factory=list)
    failures: list[tuple[Failure, int]] = dataclasses.field(default_factory=list)
    """Each with its ticket."""
    returns: tuple[int, dict[int, Returned]] | None = None
    """A call's ticket and results."""
    notices: list[str | Warning] = dataclasses.field(default_factory=list)
    """Lines for the caller's log, and warnings."""
    workers: list[WorkerInfo] | None = None
    reports: list[Report] | None = None
    stats: Stats | None = None
    fatal: Callable[[], BaseException] | None = None
    """As in `Ledger`."""
