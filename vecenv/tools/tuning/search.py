"""The search: climb from the default by short trials, then let the best few take turns."""

import contextlib
import statistics
import warnings
from collections.abc import Callable, Iterator
from time import monotonic, perf_counter
from typing import Any

from gymnasium import Env

from vecenv.monitor.stalls import StallWarning
from vecenv.pool import Pool
from vecenv.system.cpus import read_topology
from vecenv.tools.rounds import (
    Policy,
    Round,
    pooling,
    progress_bar,
    random_actions,
    stepping,
    take_turns,
)
from vecenv.tools.tuning.configs import Candidates, Config
from vecenv.tools.tuning.results import Trial, Tuning
from vecenv.validation import MOST_ENVS, positive_seconds, whole_number
from vecenv.vector import AsyncVectorEnv

_FINALISTS = 4
_TRIAL_ROUNDS = 3
_FINAL_ROUNDS = 30
# Shares of the budget.
_CLIMB = 0.65
_ROUND = 0.007
# Changes to a config that is slower than this share of the best are not tried.
_PROMISING = 0.6


def tune(
    env_fn: Callable[[], Env],
    num_envs: int | None = None,
    *,
    seconds: float = 30.0,
    policy: Policy | None = None,
    policy_seconds: float | None = None,
) -> Tuning:
    """Try worker counts, affinity and batch sizes for up to `seconds`, and rank them.

    Without `num_envs`, counts of envs are tried too. Actions are random, or come from
    `policy(observations)`, which gets batches of several sizes. `policy_seconds` stands in for a
    policy that takes that long for a batch. The default config is measured however long it takes,
    and its errors are raised. `num_workers=0` is among the trials, and runs envs in this process.

    It changes one thing at a time in the best config so far, and then the best four take turns. One
    is the `winner` only if it leads each of the others by over 3% and by more than the scatter of
    the paired rounds (a t-test at 95%); `pick` is always set. Up to five configs are open at once,
    so allow memory for that.
    """
    if not callable(env_fn):
        raise TypeError(f"env_fn must be a function that builds an env; found {env_fn!r}.")
    if policy is not None and not callable(policy):
        raise TypeError(f"policy must be a function of the observations; found {policy!r}.")
    if policy is not None and policy_seconds is not None:
        raise ValueError("policy_seconds stands in for a policy: give only one of the two.")
    count = None if num_envs is None else whole_number("num_envs", num_envs, 1, MOST_ENVS)
    thinking = 0.0 if policy_seconds is None else positive_seconds("policy_seconds", policy_seconds)
    budget = positive_seconds("seconds", seconds)
    with progress_bar(budget) as show, warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.simplefilter("ignore", StallWarning)
        search = _Search(lambda c: running(env_fn, c, policy, thinking), budget, stack, show)
        candidates = Candidates(read_topology(), count)
        search.climb(candidates)
        return Tuning(search.final(), candidates.default, search.failures)


@contextlib.contextmanager
def running(
    env_fn: Callable[[], Env],
    config: Config,
    policy: Policy | None = None,
    policy_seconds: float = 0.0,
) -> Iterator[Round]:
    """Rounds of one config, with the policy or a stand-in for it in the loop."""
    size = config.batch_size
    front = Pool if size else AsyncVectorEnv
    with front([env_fn] * config.num_envs, **config.keywords) as envs:
        if policy is None:
            actions = random_actions(envs.single_action_space, size or config.num_envs)
            policy = _busy_policy(actions, policy_seconds)
        with pooling(envs, size, policy, seed=0) if size else stepping(envs, policy) as run:
            yield run


def _busy_policy(actions: Iterator[Any], seconds: float) -> Policy:
    def think(_: Any) -> Any:
        # Not a sleep: a policy on the CPU holds a core, which the workers then lack.
        end = perf_counter() + seconds
        while perf_counter() < end:
            pass
        return next(actions)

    return think if seconds else lambda _: next(actions)


class _Search:
    def __init__(
        self,
        start: Callable[[Config], contextlib.AbstractContextManager[Round]],
        seconds: float,
        stack: contextlib.ExitStack,
        show: Callable[[str, float], None],
    ) -> None:
        self.failures: dict[Config, str] = {}
        self._start, self._budget, self._stack, self._show = start, seconds, stack, show
        self._began = monotonic()
        self._round_seconds = _ROUND * seconds
        self._rates: dict[Config, list[float]] = {}
        self._costs: dict[Config, float] = {}
        """How long each trial took, apart from the time that its rounds were meant to take."""
        self._open: dict[Config, tuple[Round, contextlib.ExitStack]] = {}
        """The best so far stay open, so that the final need not start them again."""
        self._closing_seconds = 0.0

    def _elapsed(self) -> float:
        return monotonic() - self._began

    def _speed(self, config: Config) -> float:
        return statistics.median(self._rates[config])

    def climb(self, candidates: Candidates) -> None:
        self._try(candidates.default)
        while config := self._next(candidates):
            try:
                self._try(config)
            except Exception as error:
                self.failures[config] = f"{type(error).__name__}: {error}".splitlines()[0]

    def _next(self, candidates: Candidates) -> Config | None:
        ranked = sorted(self._rates, key=self._speed, reverse=True)
        promising = [c for c in ranked if self._speed(c) >= _PROMISING * self._speed(ranked[0])]
        left = _CLIMB * self._budget - self._elapsed() - _TRIAL_ROUNDS * self._round_seconds
        for config in candidates.openers() + [n for c in promising for n in candidates.near(c)]:
            if not (config in self._rates or config in self.failures) and self._cost(config) < left:
                return config
        return None

    def _cost(self, config: Config) -> float:
        """Scaled up from the trial that is most like it."""

        def sizes(c: Config) -> tuple[float, ...]:
            processes = max(c.num_workers, 1)
            return c.num_envs, processes, c.num_envs / processes

        def scale(other: Config) -> float:
            return max(1.0, *(a / b for a, b in zip(sizes(config), sizes(other), strict=True)))

        # A trial without workers says nothing about the time that they take to start.
        return min(cost * scale(c) for c, cost in self._costs.items() if c.num_workers)

    def _try(self, config: Config) -> None:
        self._show(f"Trying {config.num_envs} envs, {config.num_workers} workers", self._elapsed())
        began = monotonic()
        with contextlib.ExitStack() as stack:
            run = stack.enter_context(self._start(config))
            run(self._round_seconds / 2)
            self._rates[config] = [run(self._round_seconds) for _ in range(_TRIAL_ROUNDS)]
            self._open[config] = run, self._stack.enter_context(stack.pop_all())
        self._costs[config] = monotonic() - began - _TRIAL_ROUNDS * self._round_seconds
        if len(self._open) > _FINALISTS:
            began = monotonic()
            self._open.pop(min(self._open, key=self._speed))[1].close()
            self._closing_seconds = max(self._closing_seconds, monotonic() - began)

    def final(self) -> list[Trial]:
        """Fresh rounds, since the luck that got a config this far must not count again."""
        finalists = {config: run for config, (run, _) in self._open.items()}
        # Closing is part of the budget. It takes far less time than starting.
        closing = sum(max(self._closing_seconds, self._costs[c] / 4) for c in self._open)
        starts: list[float] = []

        def goes_on(done: int) -> bool:
            starts.append(now := self._elapsed())
            self._show(f"Final round {done + 1}", now)
            lap = now - starts[-2] if done else 0.0
            in_time = now + lap + closing <= self._budget
            return len(finalists) > 1 and done < _FINAL_ROUNDS and in_time

        rates = take_turns(finalists, self._round_seconds, goes_on)
        trials = [
            Trial(config, rates.get(config) or first, config in rates)
            for config, first in self._rates.items()
        ]
        return sorted(trials, key=lambda t: (t.finalist, t.steps_per_second), reverse=True)
