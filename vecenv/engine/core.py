"""The engine: all that the public classes may ask of their envs, and what may follow what."""

import multiprocessing
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.process import BaseProcess
from typing import Any

import numpy as np

from vecenv.engine.closing import closed_error
from vecenv.engine.description import check_observation_mode, describe
from vecenv.engine.ledger import Ledger, Returned, values_of
from vecenv.engine.orders import sealer
from vecenv.engine.protocol import (
    DONE,
    IN_FLIGHT,
    SENDING,
    Backend,
    EngineConfig,
    Kind,
    Submission,
    WorkerInfo,
)
from vecenv.monitor.stats import Stats
from vecenv.shm.failures import Failure, as_exception
from vecenv.shm.messages import RESUMED, Call, Purpose
from vecenv.shm.results import Results
from vecenv.shm.rollouts import Arrays
from vecenv.shm.widths import ENV_ID, check_fits
from vecenv.slices.settings import AUTORESET_OPTIONS, COPY, name_for
from vecenv.system.clock import running_time
from vecenv.validation import flag, wait_seconds

ResetArguments = Mapping[int, tuple[int | None, dict[str, Any] | None]]
"""The seed and options of each env to reset, by ascending id."""
Calls = Mapping[int, tuple[Callable, tuple]]
"""For each env, a function of an env and its further arguments."""
OpenBackend = Callable[[Sequence[Callable], EngineConfig, Ledger], Backend]


class Engine:
    """Runs envs in one of two ways, as `config.batch_size` says.

    A *batch* covers all envs: `reset` or `step`, then `wait`, `collect` and `acknowledge`. A
    *stream* covers any envs that the caller owns: `reset` or `step`, and at any time `receive` and
    `acknowledge`. Either way, a reset supersedes whatever its envs have in flight.

    A refused submission changes nothing. If an exception such as Ctrl-C breaks into one, either
    none of it is sent, or the engine's next call sends the rest. Results can be taken again until
    they are acknowledged. Once a wait has raised `WorkerCrashed` or `StepTimeout`, every call does.
    """

    def __init__(
        self, env_fns: Sequence[Callable], config: EngineConfig, open_backend: OpenBackend
    ) -> None:
        check_fits("The number of envs", len(env_fns), ENV_ID)
        check_observation_mode(config.observation_mode)
        flag("ordered", config.ordered)
        self._config, self._ledger = config, Ledger(len(env_fns), config.options)
        self._slots = self._ledger.slots
        self.everyone = self._slots.everyone
        """All the ids. Given this very array, the engine can do without indexing."""
        self._batch_is_everyone = config.batch_size == len(env_fns)
        self.broken = self._ledger.broken
        """The envs that must be reset before they are stepped, and why."""
        self._latest = Submission("reset", 0, stage=DONE)
        self._backend = backend = open_backend(env_fns, config, self._ledger)
        try:
            offers_mode = config.batch_size is None and not config.hosted
            self.description = described = describe(
                backend.build(), config.observation_mode, config.same_actions, offers_mode
            )
            backend.attach(described.single_observation_space, described.single_action_space)
        except BaseException:
            self.close(timeout=0.25)
            raise

    @property
    def workers(self) -> list[WorkerInfo]:
        return self._backend.workers

    @property
    def processes(self) -> list[BaseProcess]:
        return self._backend.processes

    @property
    def pending(self) -> Kind | None:
        """The kind of the batch or call whose results are yet to be delivered."""
        latest = self._latest
        if latest.stage == DONE or latest.envs is not None or self._ledger.fatal:
            return None
        return latest.kind

    def those_in_flight(self, envs: np.ndarray) -> np.ndarray:
        """The ids among `envs` that were sent into the stream, and not yet received."""
        if self._latest.stage == SENDING:
            self._catch_up()
        if self._slots.common or self._slots.in_flight() == len(self.everyone):
            return envs
        return envs[self._slots.tickets_of(envs) != 0]

    def in_turn(self) -> np.ndarray:
        """All the ids: in an ordered stream from the one that is next, and otherwise from 0."""
        return np.roll(self.everyone, -self._slots.turn if self._config.ordered else 0)

    def reset(self, arguments: ResetArguments) -> None:
        """Start resetting the envs in `arguments`. In a batch, the rest repeat an observation."""
        seal = sealer("The options", self._backend.in_process)
        sealed = {
            env: (seed, None if options is None else seal(options))
            for env, (seed, options) in arguments.items()
        }
        envs = None if self._config.batch_size is None else np.array(list(arguments), np.intp)
        self._catch_up()
        self._submit(Submission("reset", self._slots.new_ticket(), sealed, envs))

    def step(self, actions: Any, envs: np.ndarray | None = None) -> None:
        """Start a step of the whole batch, or of these envs of a stream."""
        ledger = self._ledger
        if ledger.fatal or self._latest.stage == SENDING:
            self._catch_up()
        if envs is not None:
            self._slots.require_owned(envs)
        if ledger.broken:
            ledger.refuse_broken(envs)
        self._submit(Submission("step", self._slots.new_ticket(), None, envs), actions)

    def call(self, calls: Calls, setting: str | None = None, kind: str | None = None) -> None:
        """Run each env's function, after what that env has in flight.

        Args:
            calls: Each env's function and arguments.
            setting: Names a value that the call sets. A rebuilt env gets the latest such call.
            kind: Names a call that may change the env otherwise. A rebuilt env gets them all.
        """
        ledger = self._ledger
        if (
            setting
            and setting != AUTORESET_OPTIONS
            and not ledger.unfolded.keys().isdisjoint(calls)
        ):
            kind = setting  # It must not replace a value that a call since then may have read.
        self._send_call(calls, name_for(kind) if kind and ledger.keeps_calls else setting, "call")

    def ask(self, purpose: Purpose, contents: Mapping[int, Any]) -> list[Any]:
        """Run one stage of saving or loading these envs, and return what each answered."""
        self._send_call(contents, None, purpose)
        self.wait()
        return self._take_values()

    def roll_out(self, function: Callable, steps: int) -> None:
        """Have each worker take `steps` steps by itself, in `function(stepper, ticket)`."""
        self._send_call(dict.fromkeys(self._slots.all_envs, function), None, "rollout", steps)

    def collect_rollout(self) -> list[tuple[Any, Arrays]]:
        """After `wait`: what each worker returned, and its arrays, until the next rollout."""
        self._latest.stage = DONE
        returns = self._ledger.take_returns(self._slots.all_envs)
        if failures := [each for each in returns.values() if isinstance(each, Failure)]:
            of_envs = [failure for failure in failures if failure.operation != "policy"]
            raise as_exception(of_envs or failures[:1], "Call reset() to go on.")
        self._backend.read(None)  # As after a step, the workers' trial is over.
        parts = {env: part for env, part in enumerate(values_of(returns)) if part}
        values = values_of({env: sealed for env, (sealed, _) in parts.items()})
        return [(value, arrays) for value, (_, arrays) in zip(values, parts.values(), strict=True)]

    def start_item(self, env: int, function: Callable, item: Any) -> int:
        """Have an env run `function(env, item)` beside other items. Returns the item's number."""
        number = self._slots.new_ticket()
        sealed = sealer("An item", self._backend.in_process)((function, (item,)))
        self._catch_up()
        try:
            self._submit(Submission("call", number, Call({env: sealed}, None, "item", number)))
        finally:  # No batch or call is pending, even if an exception has broken in.
            self._latest.stage = DONE
        return number

    def take_items(self) -> dict[int, Returned]:
        """What came of the items that have ended, by number. This waits a while if none has."""
        self._catch_up()
        if not self._ledger.items:
            self._backend.poll(1, None)
        items, self._ledger.items = self._ledger.items, {}
        return items

    def require_reset(self, why: str) -> None:
        """Refuse to step any env until it has been reset. `why` follows "env 3" in the error."""
        self._ledger.break_all(why)

    def refuse_broken(self) -> None:
        """Raise the error that a step of all the envs would."""
        self._catch_up()
        self._ledger.refuse_broken(None)

    def _send_call(
        self, contents: Mapping[int, Any], setting: str | None, purpose: Purpose, number: int = 0
    ) -> None:
        seal = sealer("The arguments", self._backend.in_process)
        message = Call(
            {env: seal(each) for env, each in contents.items()}, setting, purpose, number
        )
        self._catch_up()
        if purpose == "load":  # Until `resume`.
            why = "was left by a load_state_dict() or set_state() that failed"
            self.broken.update(dict.fromkeys(contents, why))
        self._submit(Submission("call", self._slots.new_ticket(), message))

    def _submit(self, submission: Submission, actions: Any = None) -> None:
        """Accept a submission and send it. Given the latest one again, this sends the rest."""
        if submission is not self._latest:
            self._backend.prepare(submission, actions)
            self._latest = submission  # Up to here nothing has changed. From here, it will be sent.
        self._ledger.enter(submission)
        self._backend.send(submission)
        submission.stage = IN_FLIGHT if submission.envs is None else DONE

    def _catch_up(self) -> None:
        """Raise any fatal error, and finish a submission that an exception cut short."""
        if self._ledger.fatal:
            raise self._ledger.fatal()
        if self._latest.stage == SENDING:
            self._submit(self._latest)

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for the pending batch or call. False means that the time ran out."""
        if timeout is not None:
            timeout = wait_seconds(timeout)
        latest = self._latest
        if self._ledger.fatal or latest.stage == SENDING:
            self._catch_up()
        return self._backend.wait(timeout, latest if latest.kind == "call" else None)

    def collect(self) -> Results:
        """The results of the batch, after `wait`. An env's exception is raised, and ends it."""
        results = self._read(None)
        if self._latest.kind == "step":
            return results
        if self._ledger.unseen_step:
            self._ledger.note_missed_ends(results.terminated | results.truncated)
        return results._replace(final=None)

    def collect_call(self) -> list[Any]:
        """What each env returned, after `wait`. An env's exception is raised, and breaks none."""
        values = self._take_values()
        if due := self._ledger.due_for_a_fold():
            start = running_time()
            self._send_call(dict.fromkeys(due), COPY, "save")
            self.wait()
            self._take_values()
            self._ledger.note_fold(running_time() - start)
        return values

    def _take_values(self) -> list[Any]:
        self._latest.stage = DONE
        return values_of(self._ledger.take_returns(self._latest.content.calls))

    def receive(
        self, timeout: float | None, envs: np.ndarray | None = None
    ) -> tuple[np.ndarray, Results]:
        """The ids and results of a stream's next batch, or of these envs.

        An env's exception is raised. The failed envs are then the caller's, and the rest stay
        queued.
        """
        if timeout is not None:
            timeout = wait_seconds(timeout)
        slots, backend = self._slots, self._backend
        if self._ledger.fatal or self._latest.stage == SENDING:
            self._catch_up()
        wants_all = self._batch_is_everyone and (envs is None or envs is self.everyone)
        if wants_all and slots.common and timeout is None:
            backend.wait(None)  # All the envs were sent together, so none need be looked up.
            return self.everyone, self._read(self.everyone)
        size = (self._config.batch_size or 0) if envs is None else len(envs)
        if envs is None and self._config.ordered:
            envs = slots.next_in_rotation(size)
        if slots.require_in_flight(size, envs) == size:  # Nothing need be watched env by env.
            if not backend.wait(timeout):
                raise _timed_out(timeout, size - len(slots.first_ready(size)))
            if envs is None:
                envs = self.everyone if size == len(self.everyone) else slots.first_ready(size)
        else:
            envs = self._poll(size, envs, timeout)
        return envs, self._read(envs)

    def _poll(self, size: int, wanted: np.ndarray | None, timeout: float | None) -> np.ndarray:
        deadline = None if timeout is None else running_time() + timeout
        self._backend.poll(0, 0)
        while True:
            envs = self._slots.first_ready(size) if wanted is None else wanted
            missing = size - len(envs) if wanted is None else self._slots.count_unready(envs)
            if not missing:
                return envs
            left = None if deadline is None else deadline - running_time()
            if left is not None and left <= 0:
                raise _timed_out(timeout, missing)
            self._backend.poll(missing, left)

    def _read(self, envs: np.ndarray | None) -> Results:
        if self._ledger.failures:
            self._raise_failures(envs)
        results = self._backend.read(envs)
        if self._ledger.failures:  # A part of the results could not be unpickled.
            self._raise_failures(envs)
        return results

    def _raise_failures(self, envs: np.ndarray | None) -> None:
        if envs is None:
            self._latest.stage = DONE
        if failures := self._ledger.take_failures(envs):
            raise self._ledger.error_of(failures)

    def acknowledge(self, envs: np.ndarray | None = None) -> None:
        """Mark the batch, or these envs' results, as delivered. Call it just before returning."""
        if envs is None:
            self._latest.stage, self._ledger.unseen_step = DONE, False
        else:
            self._slots.release(envs, received=True)

    @property
    def turn(self) -> int:
        """Where the rotation of an ordered stream stands."""
        return self._slots.turn

    def peek(self) -> tuple[list[int], list[int], Results | None]:
        """Wait for all that a stream has in flight, and leave it queued.

        Returns:
            The queued envs, the ones among them that did not raise, and their results.
        """
        self._catch_up()
        self._backend.wait(None)
        queue = self._slots.queue()
        sound = [env for env in queue if env not in self._ledger.failures]
        return queue, sound, self._backend.read(np.array(sound)) if sound else None

    def resume(self, loaded: Sequence[int], queue: list[int], turn: int) -> Results:
        """Have envs that were just loaded write their results, and return those of all the envs.

        In a stream, the envs in `queue` stay queued, and the others are then the caller's.
        """
        envs = None if self._config.batch_size is None else np.array(loaded, np.intp)
        content = dict.fromkeys(loaded, (None, RESUMED))
        self._submit(Submission("reset", self._slots.new_ticket(), content, envs))
        self._backend.wait(None)
        if envs is None:
            results = self.collect()
            self.acknowledge()
            return results
        self._raise_failures(envs)
        results = self._backend.read(self.everyone)
        self._slots.requeue(queue, turn)
        return results

    def stats(self) -> Stats:
        """Where the time has gone so far. This waits for no env."""
        return self._backend.stats()

    def close(self, timeout: float | None = None) -> None:
        """End the workers, giving their envs `timeout` seconds to close."""
        self._ledger.fatal = closed_error
        self._backend.close(timeout)


def _timed_out(timeout: float | None, missing: int) -> Exception:
    return multiprocessing.TimeoutError(
        f"recv() timed out after {timeout} s, {missing} env(s) short of a batch. "
        "Nothing was lost: call it again."
    )
