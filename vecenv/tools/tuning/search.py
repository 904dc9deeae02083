"""The search: climb from the default by short trials, then let the best few take turns."""

from __future__ import annotations

import contextlib
import statistics
import warnings
from collections.abc import Callable
from time import monotonic

from gymnasium import Env
from rich.console import Console
from rich.progress import Progress

from vecenv.monitor.stalls import StallWarning
from vecenv.system.cpus import read_topology
from vecenv.tools.rounds import Round
from vecenv.tools.tuning.configs import Candidates, Config
from vecenv.tools.tuning.results import Trial, Tuning
from vecenv.tools.tuning.rounds import Policy, running
from vecenv.validation import positive_seconds, whole_number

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
    """
    if not callable(env_fn):
        raise TypeError(f"env_fn must be a function that builds an env; found {env_fn!r}.")
    if policy is not None and not callable(policy):
        raise TypeError(f"policy must be a function of the observations; found {policy!r}.")
    if policy is not None and policy_seconds is not None:
        raise ValueError("policy_seconds stands in for a policy: give only one of the two.")
    count = None if num_envs is None else whole_number("num_envs", num_envs, 1)
    thinking = 0.0 if policy_seconds is None else positive_seconds("policy_seconds", policy_seconds)
    budget = positive_seconds("seconds", seconds)
    console = Console(stderr=True)
    # Without a thread to redraw it, which would compete with what is being timed.
    bar = Progress(
        console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    )
    with bar, warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.simplefilter("ignore", StallWarning)
        search = _Search(lambda c: running(env_fn, c, policy, thinking), budget, stack, bar)
        candidates = Candidates(read_topology(), count)
        search.climb(candidates)
        return Tuning(search.final(), candidates.default, search.failures)


class _Search:
    def __init__(
        self,
        start: Callable[[Config], contextlib.AbstractContextManager[Round]],
        seconds: float,
        stack: contextlib.ExitStack,
        bar: Progress,
    ) -> None:
        self.failures: dict[Config, str] = {}
        self._start, self._budget, self._stack, self._bar = start, seconds, stack, bar
        self._task = bar.add_task("", total=seconds)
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

    def _show(self, text: str) -> None:
        self._bar.update(self._task, description=text, completed=self._elapsed(), refresh=True)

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
        self._show(f"Trying {config.num_envs} envs, {config.num_workers} workers")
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
        rates: dict[Config, list[float]] = {config: [] for config in self._open}
        # Closing is part of the budget. It takes far less time than starting.
        closing = sum(max(self._closing_seconds, self._costs[c] / 4) for c in self._open)
        lap = 0.0
        for number in range(_FINAL_ROUNDS if len(rates) > 1 else 0):
            began = self._elapsed()
            if began + lap + closing > self._budget:
                break
            for config in reversed(rates) if number % 2 else rates:
                self._show(f"Final round {number + 1}")
                rates[config].append(self._open[config][0](self._round_seconds))
            lap = self._elapsed() - began
        trials = [
            Trial(config, rates.get(config) or first, config in rates)
            for config, first in self._rates.items()
        ]
        return sorted(trials, key=lambda t: (t.finalist, t.steps_per_second), reverse=True)
