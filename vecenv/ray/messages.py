"""What the caller and a node say to each other. Env ids and tickets are the caller's."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from gymnasium import Space

from vecenv.engine.ledger import Returned
from vecenv.engine.placement import Site
from vecenv.engine.protocol import EngineConfig, Kind, WorkerInfo
from vecenv.monitor.stats import Stats
from vecenv.pickling import Sealed
from vecenv.ray.hosts import Surroundings
from vecenv.shm.failures import Failure
from vecenv.shm.messages import Recipe, Report
from vecenv.shm.transfer import Parcel


class Start(NamedTuple):
    """A node's first order. Only a replacement has restarts, names, seeds and settings."""

    num_envs: int
    site: Site
    config: EngineConfig
    recipe: Recipe
    surroundings: Surroundings
    restarts: list[int]
    """Of each worker, this one included."""
    names: dict[int, str]
    seeds: dict[int, int]
    settings: dict[int, dict[str, Sealed]]


class NodeAttach(NamedTuple):
    """Its second. The spaces are the caller's, so that all nodes lay their arrays out alike."""

    observation_space: Space
    action_space: Space
    last_good: Parcel | None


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


@dataclasses.dataclass
class Answer:
    """Each message has one, and they are read in order. Most fields are set only on a change."""

    busy: bool = False
    """Whether more is to come, so that the node must be asked again."""
    parcel: Parcel | None = None
    answered: Any = None
    """The parcel's envs, and their tickets."""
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
