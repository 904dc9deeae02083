"""The caller's end of the connection to one node."""

from collections import deque
from typing import Any, NamedTuple

import numpy as np
import ray

from vecenv.engine.protocol import Submission, WorkerInfo
from vecenv.errors import WorkerLost
from vecenv.monitor.stats import Stats
from vecenv.pickling import Sealed, dumps, unseal
from vecenv.ray.hosts import Host
from vecenv.ray.messages import AskStats
from vecenv.ray.request import Share
from vecenv.shm.widths import WORD
from vecenv.system.clock import running_time

MAX_CALLS = 4
"""How many messages a node may have unanswered. Each takes a thread there."""

ASK_STATS = dumps(AskStats())


class NodeInfo(NamedTuple):
    """One entry of `envs.nodes`."""

    node_id: str
    """As in `ray.nodes()`."""
    address: str
    env_ids: range
    actor: Any
    pid: int


class NodeLink:
    """Lasts as long as the engine, through any replacements of its actor."""

    def __init__(self, index: int, share: Share) -> None:
        self.index, self.share, self.envs = index, share, share.envs
        self.actor: Any = None
        self.host: Host
        self.cpus: list[int] | None = None
        self.workers: list[WorkerInfo] = []
        self.tickets = np.zeros(len(share.envs), WORD)
        """For each env, the ticket of the reset or step that it has yet to answer, or 0."""
        self.orders = np.empty(len(share.envs), object)
        """For each env, that reset or step itself, which a replacement is given again."""
        self.call: tuple[Submission, Sealed] | None = None
        """The call that the node has yet to answer, and its order."""
        self.items: dict[int, Sealed] = {}
        """The orders for the items of a `map` that the node has yet to answer, by their numbers."""
        self.stats: Stats | None = None
        self.owes_stats = False
        self.loss: WorkerLost | None = None
        """What became of the node's previous actor."""
        self.results = 0
        """How many results the envs have given since that loss."""

    def connect(self, actor: Any) -> None:
        self.actor = actor
        self.answers: deque[Any] = deque([actor.survey.remote()])
        self.since = running_time()
        """When the next answer began to be due."""
        self.found = self.running = self.busy = False
        self.cpus = None
        self._sent = 0

    def post(self, submission: Submission, envs: np.ndarray | None, order: Sealed) -> None:
        """Send a call, or a reset or step that these envs are to answer."""
        if envs is None and submission.content.purpose == "item":
            self.items[submission.content.number] = order
        elif envs is None:
            self.call = submission, order
        else:
            rows = envs - self.envs.start
            self.tickets[rows], self.orders[rows] = submission.ticket, order
        if self.running:  # A replacement gets what is unanswered once it is ready.
            self.send(order)

    def note_answered(self, envs: np.ndarray, tickets: np.ndarray) -> None:
        rows = envs - self.envs.start
        self.tickets[rows[self.tickets[rows] == tickets]] = 0
        self.results += len(rows)

    @property
    def operation(self) -> str:
        """What the node is doing, for the report of its loss."""
        if not self.running:
            return "start"
        if self.tickets.any():
            return unseal(self.orders[self.tickets.argmax()]).kind
        if self.call and self.call[0].content.purpose == "rollout":
            return "step"
        return "call" if self.call or self.items else "idle"

    def send(self, *orders: Sealed) -> None:
        """Send the node one message. With no order, the message only asks for results."""
        if not self.answers:
            self.since = running_time()
        self.answers.append(self.actor.exchange.remote(self._sent, *orders))
        self._sent += 1

    def kill(self) -> None:
        """The node's guardian then ends the workers, and removes their files."""
        actor, self.actor = self.actor, None
        if actor is not None:
            self.answers.clear()
            ray.kill(actor)
