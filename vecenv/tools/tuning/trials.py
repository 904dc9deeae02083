"""Tries each config of a small grid briefly, and then lets the best few take turns."""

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
from vecenv.tools.tuning.configs import Config, grid
from vecenv.tools.tuning.results import Trial, Tuning
from vecenv.validation import env_count, positive_seconds
from vecenv.vector import AsyncVectorEnv

_FINALISTS = 4
_TRIAL_ROUNDS = 3
_FINAL_ROUNDS = 30
_TRIALS_SHARE = 0.65  # Of the budget. The rest is for the final.
_ROUND_SHARE = 0.007


def tune(
    env_fn: Callable[[], Env],
    num_envs: int | None = None,
    *,
    seconds: float = 30.0,
    policy: Policy | None = None,
    policy_seconds: float | None = None,
) -> Tuning:
    """Try worker counts, affinity and batch sizes for up to `seconds`, and rank them.

    Each config of a small grid is timed briefly, as far as the time allows, and then the best four
    take turns. The default config is measured however long it takes, and its errors are raised. Up
    to five configs are open at once, and one of them, `num_workers=0`, runs envs in this process.

    Args:
        env_fn: Builds one env.
        num_envs: The number of envs. Without it, 2, 8 and 32 for each core are tried.
        seconds: The time budget.
        policy: Maps a batch of observations, of any size, to actions. The default is random ones.
        policy_seconds: Stands in for a policy that computes this long for each batch.

    Returns:
        The ranking. It has a `winner` only if one config leads every other by over 3% and by more
        than the scatter of the paired rounds (a t-test at 95%). Its `pick` is always set.
    """
    if not callable(env_fn):
        raise TypeError(f"env_fn must be a function that builds an env; found {env_fn!r}.")
    if policy is not None and not callable(policy):
        raise TypeError(f"policy must be a function of the observations; found {policy!r}.")
    if policy is not None and policy_seconds is not None:
        raise ValueError("policy_seconds stands in for a policy: give only one of the two.")
    count = None if num_envs is None else env_count("num_envs", num_envs)
    thinking = 0.0 if policy_seconds is None else positive_seconds("policy_seconds", policy_seconds)
    budget = positive_seconds("seconds", seconds)
    with progress_bar(budget) as show, warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.simplefilter("ignore", StallWarning)
        trials = _Trials(lambda c: running(env_fn, c, policy, thinking), budget, stack, show)
        default, *others = grid(read_topology(), count)
        trials.try_each(default, others)
        return Tuning(trials.final(), default, trials.failures)


@contextlib.contextmanager
def running(
    env_fn: Callable[[], Env],
    config: Config,
    policy: Policy | None = None,
    policy_seconds: float = 0.0,
) -> Iterator[Round]:
    """Rounds of one config, with the policy or a stand-in for it in the loop."""
    size = config.batch_size
    cls = Pool if size else AsyncVectorEnv
    with cls([env_fn] * config.num_envs, **config.keywords) as envs:
        if policy is None:
            actions = random_actions(envs.single_action_space, size or config.num_envs)
            policy = _busy_policy(actions, policy_seconds)
        with pooling(envs, size, policy, seed=0) if size else stepping(envs, policy) as run:
            yield run


def _busy_policy(actions: Iterator[Any], seconds: float) -> Policy:
    def think(_: object) -> object:
        # Not a sleep: a policy on the CPU holds a core, which the workers then lack.
        end = perf_counter() + seconds
        while perf_counter() < end:
            pass
        return next(actions)

    return think if seconds else lambda _: next(actions)


class _Trials:
    """Times configs within a budget of `seconds`. `start` opens one, and `stack` closes all."""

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
        self._round_seconds = _ROUND_SHARE * seconds
        self._rates: dict[Config, list[float]] = {}
        self._open: dict[Config, tuple[Round, contextlib.ExitStack]] = {}
        """The best so far stay open, so that the final need not start them again."""
        self._start_seconds: dict[Config, float] = {}

    def _elapsed(self) -> float:
        return monotonic() - self._began

    def _speed(self, config: Config) -> float:
        return statistics.median(self._rates[config])

    def try_each(self, default: Config, others: list[Config]) -> None:
        """Time the default, and each other config that is likely to start in the time left."""
        self._try(default)
        for config in others:
            scale = max(
                config.num_envs / default.num_envs,
                config.num_workers / default.num_workers,
                default.num_workers / max(config.num_workers, 1),  # Fewer processes build the envs.
            )
            needed = scale * self._start_seconds[default] + _TRIAL_ROUNDS * self._round_seconds
            if self._elapsed() + needed > _TRIALS_SHARE * self._budget:
                continue
            try:
                self._try(config)
            except Exception as error:
                self.failures[config] = f"{type(error).__name__}: {error}".splitlines()[0]

    def _try(self, config: Config) -> None:
        self._show(f"Trying {config.num_envs} envs, {config.num_workers} workers", self._elapsed())
        began = monotonic()
        with contextlib.ExitStack() as stack:
            run = stack.enter_context(self._start(config))
            run(self._round_seconds / 2)
            self._start_seconds[config] = monotonic() - began
            self._rates[config] = [run(self._round_seconds) for _ in range(_TRIAL_ROUNDS)]
            self._open[config] = run, self._stack.enter_context(stack.pop_all())
        if len(self._open) > _FINALISTS:
            self._open.pop(min(self._open, key=self._speed))[1].close()

    def final(self) -> list[Trial]:
        """Let the open configs take turns, and rank all that were tried.

        Their first rounds are dropped: the luck that got a config this far must not count again.
        """
        finalists = {config: run for config, (run, _) in self._open.items()}
        # Closing is part of the budget. It takes far less time than starting.
        closing = sum(self._start_seconds[config] for config in self._open) / 4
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
