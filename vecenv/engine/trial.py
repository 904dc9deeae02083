"""Keeps workers on trial until the first result, and starts others if the envs need that."""

import dataclasses
import threading
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any, Protocol, TypeVar

import numpy as np
from gymnasium import Space

from vecenv.engine.closing import closed_error
from vecenv.engine.ledger import Ledger
from vecenv.engine.protocol import Backend, EngineConfig, Submission, WorkerInfo
from vecenv.engine.remedies import Remedies, StartAgain, StartFresh, logger
from vecenv.errors import VecEnvError
from vecenv.monitor.stats import Stats
from vecenv.shm.messages import Report
from vecenv.shm.results import Results

T = TypeVar("T")

_MOST_SUBMISSIONS = 1000  # Kept for repeating. A caller may make calls for ever, and never reset.
_STRAGGLER_SECONDS = 5.0  # How long a stream's first batch waits for the other envs' first resets.


class Launcher(Protocol):
    """Opens backends for one list of factories, with the script as it was at the start."""

    def open(self, config: EngineConfig, ledger: Ledger) -> Backend:
        """Start a backend. This may rule out some of `config.remedies`, and raise `StartAgain`."""

    def shortage(self, workers: int) -> str | None:
        """Why that many workers cannot be had, if they cannot."""

    def stop_forking(self, reason: str, script_is_unchanged: bool) -> None:
        """From now on, start workers fresh.

        Args:
            reason: Why, for `envs.workers`.
            script_is_unchanged: Whether the constructor is still running, so that a snapshot can be
                taken of this process. Later, it is taken of the template.
        """

    def close(self) -> None:
        """Give up the template and the snapshot."""


class Trial:
    """A `Backend` that passes all calls on to a real one, which it replaces on `StartAgain`.

    The new one is built, and given again the calls and resets so far, so the caller notices only
    the delay. The first result or step ends the trial.
    """

    in_process = False

    def __init__(
        self, launcher: Launcher, count: int, config: EngineConfig, ledger: Ledger
    ) -> None:
        self._launcher, self._count, self._config, self._ledger = launcher, count, config, ledger
        self._backend: Backend | None = None
        self._remedies = Remedies()
        self._is_ready = False
        """Whether `_backend` has been built, and given all the submissions so far."""
        self._demand: StartAgain | None = None
        self._reports: list[Report] = []
        self._spaces: tuple[Space, Space] | None = None
        self._submissions: list[Submission] = []
        self._lock = threading.RLock()  # Another thread may close at any time.
        self._closed = False

    @property
    def workers(self) -> list[WorkerInfo]:
        return self._backend.workers if self._backend else []

    @property
    def processes(self) -> list[BaseProcess]:
        return self._backend.processes if self._backend else []

    def build(self) -> list[Report]:
        return self._attempt(lambda _: self._reports)

    def attach(self, observation_space: Space, action_space: Space) -> None:
        self._attempt(lambda backend: backend.attach(observation_space, action_space))
        self._spaces = observation_space, action_space

    def prepare(self, submission: Submission, actions: Any = None) -> None:
        if submission.kind == "step" or len(self._submissions) == _MOST_SUBMISSIONS:
            self._attempt(self._end)
        self._attempt(lambda backend: backend.prepare(submission, actions))

    def send(self, submission: Submission) -> None:
        if not any(each is submission for each in self._submissions[-1:]):
            self._submissions.append(submission)
        self._attempt(lambda backend: backend.send(submission))

    def wait(self, timeout: float | None, call: Submission | None = None) -> bool:
        return self._attempt(lambda backend: backend.wait(timeout, call))

    def poll(self, missing: int, timeout: float | None) -> None:
        self._attempt(lambda backend: backend.poll(missing, timeout))

    def read(self, envs: np.ndarray | None) -> Results:
        if envs is not None and self._remedies.one_per_env:
            self._attempt(lambda backend: backend.wait(_STRAGGLER_SECONDS))
        self._attempt(self._end)
        return self._attempt(lambda backend: backend.read(envs))

    def stats(self) -> Stats:
        return self._attempt(lambda backend: backend.stats())

    def close(self, timeout: float | None = None) -> None:
        with self._lock:
            self._closed = True
            if self._backend:
                self._backend.close(timeout)
            self._launcher.close()

    def _end(self, backend: Backend) -> None:
        """End the trial. The backend's methods replace these, so that a step pays nothing."""
        self._remedies.close()
        self._submissions.clear()
        for name in ("prepare", "send", "wait", "poll", "read"):
            setattr(self, name, getattr(backend, name))

    def _attempt(self, operation: Callable[[Backend], T]) -> T:
        """Run an operation on the backend, starting a new one first whenever one is needed."""
        while True:
            try:
                if not self._is_ready:
                    self._start()
                assert self._backend is not None
                return operation(self._backend)
            except StartAgain as demand:
                self._is_ready, self._demand = False, type(demand)(str(demand).partition("\n")[0])

    def _start(self) -> None:
        """Close any present backend, open the next, and repeat on it all that was done so far."""
        ledger = self._ledger
        with self._lock:
            if self._closed:
                raise closed_error()
            if self._backend:
                # Forks that are deadlocked will not close their envs, however long they are given.
                self._backend.close(0 if isinstance(self._demand, StartFresh) else None)
            ledger.fatal = None
            ledger.settings.clear()  # The calls that made them are about to be repeated.
            if self._demand:
                self._meet(self._demand)
                self._demand = None
            options = self._config.options
            may_choose = options.num_workers is None and not self._config.hosted
            affordable = may_choose and not self._launcher.shortage(self._count)
            self._remedies = Remedies(options.context is None, may_choose, affordable)
            config = self._config._replace(remedies=self._remedies)
            self._backend = backend = self._launcher.open(config, ledger)
        self._reports = backend.build()
        if self._spaces:
            backend.attach(*self._spaces)
        for submission in self._submissions:
            backend.prepare(submission)
            ledger.enter(submission)
            backend.send(submission)
            backend.wait(None)
        self._is_ready = True

    def _meet(self, demand: StartAgain) -> None:
        """Change how the next backend starts, as `demand` asks. If that cannot be, the run ends."""
        try:
            if isinstance(demand, StartFresh):
                logger.info("Starting the workers again, fresh: %s.", demand)
                self._launcher.stop_forking(str(demand), script_is_unchanged=not self._spaces)
            else:
                self._give_each_env_a_process(str(demand))
        except VecEnvError as error:
            message = str(error)
            self._ledger.fatal = lambda: VecEnvError(message)
            raise

    def _give_each_env_a_process(self, reason: str) -> None:
        if shortage := self._launcher.shortage(self._count):
            raise VecEnvError(
                f"Each env needs a process of its own, since {reason}. But {shortage}. Use fewer "
                "envs, or pass num_workers=... to let them share processes all the same."
            )
        logger.warning(
            "Each of the %d envs gets a process of its own, since %s. num_workers= overrules this.",
            *(self._count, reason),
        )
        options = dataclasses.replace(self._config.options, num_workers=self._count)
        self._config = self._config._replace(options=options)
