"""What an engine is made with, and what it may ask of the backend that runs its envs."""

import dataclasses
from multiprocessing.process import BaseProcess
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from gymnasium import Space
from gymnasium.vector import AutoresetMode

from vecenv.engine.description import ObservationMode
from vecenv.engine.options import Options
from vecenv.engine.remedies import Remedies
from vecenv.isolation.randomness import Randomness
from vecenv.monitor.stats import Stats
from vecenv.shm.messages import Report
from vecenv.shm.results import Results

Kind = Literal["reset", "step", "call"]

# The stages of a submission.
SENDING = 0  # Accepted. If an exception breaks in now, the engine's next call sends the rest.
IN_FLIGHT = 1  # Its results are the caller's to wait for and collect.
DONE = 2  # Delivered, or left to the slots, which follow a stream env by env.


class EngineConfig(NamedTuple):
    """How a public class uses its engine."""

    options: Options
    autoreset_mode: AutoresetMode
    observation_mode: ObservationMode = "same"
    copy: bool = True
    """With False, a batch's observations are arrays that the next one writes over."""
    batch_size: int | None = None
    """For a stream, how many results are received at a time. None for whole batches."""
    ordered: bool = False
    """Whether a stream's envs are received in rotation, and not as they finish."""
    same_actions: bool = True
    """With False, the envs' action spaces may have different bounds."""
    hosted: bool = False
    """Whether a factory builds one `VectorEnv` for a whole slice."""
    rollouts: bool = False
    """Whether the workers will be asked for whole rollouts."""
    randomness: Randomness | None = None
    """How workers seed their envs' global generators. Set when the backend is opened."""
    remedies: Remedies = Remedies()
    """The ways in which the workers may yet be started again. Set by the `Trial`."""


@dataclasses.dataclass(slots=True)
class Submission:
    """A reset, step or call. The latest submission tells the engine what is in flight."""

    kind: Kind
    ticket: int
    """Numbers the submissions, from 1."""
    content: Any = None
    """A `Reset` or a `Call`. A step's actions go straight to the backend."""
    envs: np.ndarray | None = None
    """The envs that it puts in a stream. None for a batch or a call."""
    stage: int = SENDING
    posts: Any = None
    """What the backend is to send, in a form of its own. None for a step of all envs."""
    bank: int = 0
    """Which of the shared banks takes its observations."""


class WorkerInfo(NamedTuple):
    """One entry of `envs.workers`."""

    pid: int
    cpus: tuple[int, ...] | None
    """None if it is not pinned."""
    env_ids: range
    kind: str
    """How it steps its slice."""
    restarts: int
    start_method: str
    """ "fork" or "spawn"."""
    start_reason: str


class Backend(Protocol):
    """Carries submissions to the workers, on this machine or on a cluster, and results back.

    A backend notes what comes back in the engine's `Ledger`. It replaces lost workers, or else
    enters a fatal error there.

    An exception may break into any method, which can then be called again.
    """

    in_process: bool
    """Whether values reach the envs without being pickled."""

    @property
    def workers(self) -> list[WorkerInfo]: ...

    @property
    def processes(self) -> list[BaseProcess]: ...

    def build(self) -> list[Report]:
        """Start the workers, and have them build their envs."""

    def attach(self, observation_space: Space, action_space: Space) -> None:
        """Make room for the actions and results of envs with these spaces."""

    def prepare(self, submission: Submission, actions: Any = None) -> None:
        """Check the actions and fill in `submission.posts`. Nothing is sent."""

    def send(self, submission: Submission) -> None:
        """Send whatever part of a prepared submission has not been sent."""

    def wait(self, timeout: float | None, call: Submission | None = None) -> bool:
        """Wait until all that was sent is answered, or this call. False if the time ran out."""

    def poll(self, missing: int, timeout: float | None) -> None:
        """Take in streamed results and items, waiting for up to `missing` more. May end early."""

    def read(self, envs: np.ndarray | None) -> Results:
        """The results of the batch, or of these ready envs."""

    def stats(self) -> Stats:
        """Where the time has gone so far. This waits for no env."""

    def close(self, timeout: float | None = None) -> None:
        """End the workers, giving their envs `timeout` seconds to close."""
