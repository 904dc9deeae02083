"""What an engine knows of its envs besides their results, wherever they run."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

import numpy as np
from gymnasium.error import ResetNeeded

from vecenv.engine.options import Options
from vecenv.engine.ownership import Slots
from vecenv.engine.protocol import Submission
from vecenv.errors import InvalidResult, WorkerLost
from vecenv.pickling import Sealed, seal, unseal
from vecenv.shm.failures import Failure, as_exception, capture
from vecenv.shm.messages import Call
from vecenv.slices.settings import COPY_DATA, is_a_call
from vecenv.system.clock import running_time

# A rebuilt env gets the user's calls again. To *fold* them is to replace them by a copy of the env.
# That is done at the latest after 100 calls, or when their arguments take a megabyte.
_CALL_WEIGHT, _FOLD_WEIGHT = 10_000, 1_000_000

Returned = Sealed | Failure | WorkerLost
"""What came of a call, for one env."""


class Ledger:
    """Every method can be repeated with no further effect, so an exception may break into any."""

    def __init__(self, num_envs: int, options: Options) -> None:
        self.slots = Slots(num_envs)
        self.fatal: Callable[[], BaseException] | None = None
        """Once the engine cannot go on, makes the error that every call raises. A stored error
        would keep its traceback's frames, and so keep the envs from being dropped."""
        self.failures: dict[int, Failure] = {}
        """Exceptions in a reset or step that the caller has not seen."""
        self.broken: dict[int, str] = {}
        """The envs that must be reset before they are stepped, and why."""
        self.unseen_step = False
        """Whether a batch was stepped, and no batch has been delivered since."""
        self.returns: dict[int, Returned] = {}
        self.items: dict[int, Returned] = {}
        """What came of the items of a `map`, by their numbers."""
        self.seeds: dict[int, int] = {}
        """For a restart: each env's last seed."""
        self.settings: dict[int, dict[str, Sealed]] = {}
        """For a restart: what the user has done to each env. See `slices/settings.py`."""
        self.unfolded: dict[int, int] = {}
        """For each env, the weight of the calls among its settings since the last fold."""
        self._next_fold = -math.inf
        """When, by `running_time`, time may be spent on copying the envs again."""
        self.keeps_calls = bool(options.restart_limit or options.checkpoints)
        self._checked: dict[int, Sealed] = {}
        """The `Load` that each env was last sent."""
        self._options = options
        self._reset_tickets: dict[int, int] = {}

    def enter(self, submission: Submission) -> None:
        """Note a submission, before any of it is sent."""
        if submission.envs is not None:
            self.slots.claim(submission.envs, submission.ticket)
        elif submission.kind == "step":
            self.unseen_step = True
        elif submission.kind == "call" and submission.content.purpose == "item":
            # All of them, since which envs get items is up to chance.
            self.break_all("was lent to map(), and has not been reset since")
        if submission.kind == "reset":
            if len(submission.content) == len(self.slots.everyone):
                self.slots.restart_rotation()
            for env, (seed, _) in submission.content.items():
                self._reset_tickets[env] = submission.ticket
                self.failures.pop(env, None)
                self.broken.pop(env, None)
                if seed is not None:
                    self.seeds[env] = seed

    def fail(self, failure: Failure, ticket: int | None = None) -> None:
        """Note a failure in the submission with this ticket, unless a reset has superseded that."""
        if ticket is None or ticket >= self._reset_tickets.get(failure.env, 0):
            self.broken[failure.env] = "raised an exception and has not been reset since"
            self.failures[failure.env] = failure

    def break_all(self, why: str) -> None:
        """Require a reset of every env. `why` follows "env 3" in the error."""
        if len(self.broken) < len(self.slots.all_envs):
            self.broken.update(dict.fromkeys(self.slots.all_envs, why))

    def note_missed_ends(self, ended: np.ndarray) -> None:
        """Require a reset of envs whose episode ended in a step that the caller never saw."""
        for env in ended.nonzero()[0].tolist():
            self.broken[env] = "ended its episode in a step whose results were never returned"

    def note_returns(self, call: Call, returns: Mapping[int, Returned]) -> None:
        """Note what came of a call, and keep the call for restarts where it succeeded."""
        if call.purpose == "item":
            self.items.update(dict.fromkeys([call.number], *returns.values()))
            return
        self.returns.update(returns)
        if call.purpose == "check" and self._options.restart_limit:
            self._checked.update(call.calls)
        if call.purpose == "load" or (call.setting and self.keeps_calls):
            for env, value in returns.items():
                if not isinstance(value, Failure | WorkerLost):
                    self._note_settings(env, call, value)

    def _note_settings(self, env: int, call: Call, returned: Sealed) -> None:
        if call.purpose == "call":
            assert call.setting is not None
            settings, sealed = self.settings.setdefault(env, {}), call.calls[env]
            if settings.pop(call.setting, None) is None and is_a_call(call.setting):
                self.unfolded[env] = self.unfolded.get(env, 0) + max(len(sealed), _CALL_WEIGHT)
            settings[call.setting] = sealed
            return
        if call.purpose == "save" and unseal(returned) is None:  # The worker keeps the calls.
            self.unfolded[env] = 0
            return
        self.unfolded.pop(env, None)
        if call.purpose == "save":
            self.settings[env] = dict(unseal(returned))
        elif self._options.restart_limit:
            seed, self.settings[env], _ = unseal(returned)
            self.settings[env][COPY_DATA] = self._checked[env]
            self.seeds.pop(env, None)
            self.seeds.update({} if seed is None else {env: seed})

    def due_for_a_fold(self) -> list[int]:
        """The envs to copy now, so that a rebuild can start from the copy and repeat no calls."""
        has_time = self._options.restart_limit and running_time() >= self._next_fold
        least = 1 if has_time else _FOLD_WEIGHT
        return sorted(env for env, weight in self.unfolded.items() if weight >= least)

    def note_fold(self, seconds: float) -> None:
        """Let copying the envs take a twentieth of the run's time, and two seconds at once."""
        self._next_fold = max(self._next_fold, running_time() - 40) + 20 * seconds

    def unpickle_part(self, env: int, what: str, sealed: Sealed) -> Any:
        """Unpickle a part of an env's result. If that fails, fail the env and return None."""
        value = _unpickled(env, what, "its result", sealed)
        if isinstance(value, Failure):
            self.fail(value)
            return None
        return value

    def refuse_broken(self, envs: np.ndarray | None) -> None:
        """Raise `ResetNeeded` if any of these envs, or of all, must be reset first."""
        broken = self.broken.keys() if envs is None else self.broken.keys() & envs.tolist()
        if broken:
            first, others = min(broken), sorted(broken)[1:9]
            also = f" So must {', '.join(f'env {env}' for env in others)}." if others else ""
            raise ResetNeeded(
                f"env {first} {self.broken[first]}. It must be reset before the next step.{also}"
            )

    def take_failures(self, envs: np.ndarray | None) -> list[Failure]:
        """The unseen failures of these envs, or of all. Those envs are then the caller's."""
        failed = sorted(self.failures if envs is None else self.failures.keys() & envs.tolist())
        self.slots.release(np.array(failed, np.intp))
        return [self.failures.pop(env) for env in failed]

    def error_of(self, failures: list[Failure]) -> BaseException:
        remedy = "Reset it to go on."
        if self._options.on_failure == "restart":
            remedy = f"It was not rebuilt (max_restarts={self._options.restart_limit}). {remedy}"
        return as_exception(failures, remedy)

    def take_returns(self, envs: Iterable[int]) -> dict[int, Returned]:
        returns = {env: self.returns[env] for env in envs}
        self.returns.clear()
        return returns

    def give_up(self, make_error: Callable[[], BaseException]) -> NoReturn:
        """Raise this error, and have every later call raise it too."""
        self.fatal = make_error
        raise make_error()


def values_of(returns: dict[int, Returned]) -> list[Any]:
    """What each env's call returned. An env's exception is raised."""
    values = []
    for env, value in returns.items():
        if isinstance(value, WorkerLost):
            raise copy.copy(value)
        failed = isinstance(value, Failure)
        values.append(value if failed else _unpickled(env, "The value", "call", value))  # type: ignore[arg-type]
    if failures := [value for value in values if isinstance(value, Failure)]:
        raise as_exception(failures)
    return values


def _unpickled(env: int, what: str, operation: str, sealed: Sealed) -> Any:
    """The value, or the `Failure` of the env that sent it."""
    try:
        return unseal(sealed)
    except Exception as error:
        try:
            unseal(sealed)
        except Exception:
            problem = InvalidResult(f"{what} cannot be unpickled outside its worker: {error!r}")
            problem.__cause__ = error
            return capture(env, operation, problem, seal)
        raise  # The pickle is sound, so this came from a signal handler.
