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
from vecenv.shm.transfer import RowCopy


class Start(NamedTuple):
    """A node's first order. Only a replacement has restarts, names, seeds and settings."""

    num_envs: int
    site: Site
    config: EngineConfig
    recipe: Recipe
    surroundings: Surroundings
    restarts: list[int]
    """Each worker's count of restarts, this one included."""
    names: dict[int, str]
    seeds: dict[int, int]
    settings: dict[int, dict[str, Sealed]]


class NodeAttach(NamedTuple):
    """A node's second order. With the caller's spaces, all nodes lay their arrays out alike."""

    observation_space: Space
    action_space: Space
    last_good: RowCopy | None


class Order(NamedTuple):
    """A node's part of a submission. Options and calls stay pickled until they reach a worker."""

    kind: Kind
    ticket: int
    envs: list[int] | None
    """The envs that it puts in a stream."""
    content: Any
    """The actions, a `Reset` or a `Call`."""


class AskStats(NamedTuple):
    """The order to put the node's statistics in the answer."""


@dataclasses.dataclass
class Answer:
    """A node's answer to one message. They are read in order, and most fields tell of a change."""

    busy: bool = False
    """Whether more is to come, so that the node must be asked again."""
    copied: RowCopy | None = None
    answered: tuple[np.ndarray, np.ndarray] | None = None
    """The envs in `copied`, and their tickets."""
    failures: list[tuple[Failure, int]] = dataclasses.field(default_factory=list)
    """Each failure with its ticket."""
    returns: tuple[int, dict[int, Returned]] | None = None
    """A call's ticket and results."""
    items: dict[int, Returned] = dataclasses.field(default_factory=dict)
    """As in `Ledger`."""
    notices: list[str | Warning] = dataclasses.field(default_factory=list)
    """Lines for the caller's log, and warnings."""
    workers: list[WorkerInfo] | None = None
    reports: list[Report] | None = None
    stats: Stats | None = None
    fatal: Callable[[], BaseException] | None = None
    """As in `Ledger`."""
