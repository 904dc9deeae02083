"""Timed rounds of stepping, which contenders run in turns. `bench` and `tune` both use these."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from time import perf_counter, sleep
from typing import Any, TypeVar

from gymnasium import Space
from gymnasium.vector.utils import batch_space
from rich.console import Console
from rich.progress import Progress

Round = Callable[[float], float]
"""Runs for about so many seconds, and returns env steps a second."""
Policy = Callable[[Any], Any]
"""Maps a batch of observations to a batch of actions."""
Key = TypeVar("Key")


def random_actions(single_space: Space, size: int | None, pause: float = 0.0) -> Iterator[Any]:
    """Seeded actions or batches of them, each after a sleep of `pause` seconds.

    They are drawn beforehand, so that sampling is not timed.
    """
    space = deepcopy(single_space) if size is None else batch_space(single_space, size)
    space.seed(0)
    actions = itertools.cycle([space.sample() for _ in range(1009 if (size or 1) < 1000 else 101)])

    def paused() -> Iterator[Any]:
        for action in actions:
            sleep(pause)
            yield action

    return paused() if pause else actions


def timed(advance: Callable[[], object], steps_each: int) -> Round:
    """A round that repeats `advance`, each call of which makes `steps_each` env steps."""

    def run(seconds: float) -> float:
        calls, start = 0, perf_counter()
        while (elapsed := perf_counter() - start) < seconds or not calls:
            advance()
            calls += 1
        return calls * steps_each / elapsed

    return run


@contextlib.contextmanager
def stepping(
    envs: Any, policy: Policy | None = None, *, pause: float = 0.0, seed: int | None = 0
) -> Iterator[Round]:
    """Yield timed rounds of any library's vector env, and then close it.

    Without a policy, the actions are those of `random_actions`.
    """
    with contextlib.closing(envs):
        if policy is None:
            envs.reset(seed=seed)
            actions = random_actions(envs.single_action_space, envs.num_envs, pause)
            yield timed(lambda: envs.step(next(actions)), envs.num_envs)
            return
        observations = envs.reset(seed=seed)[0]

        def advance() -> None:
            nonlocal observations
            observations = envs.step(policy(observations))[0]

        yield timed(advance, envs.num_envs)


@contextlib.contextmanager
def pooling(
    pool: Any, size: int, policy: Policy | None = None, *, pause: float = 0.0, **reset: Any
) -> Iterator[Round]:
    """Yield timed rounds of a pool with batches of `size`, and then close it.

    Each round fills the pool and drains it, so that no work in flight disturbs the next. With
    random actions, the filling and draining are timed. With a policy they are not, since a training
    run does them once.
    """
    with contextlib.closing(pool):
        if policy is None:
            actions = random_actions(pool.single_action_space, size, pause)
        batches = range(pool.num_envs // size)
        pool.async_reset(**reset)
        held = [pool.recv() for _ in batches]

        def decide(batch: Any) -> tuple[Any, Any]:
            return next(actions) if policy is None else policy(batch[0]), batch[4]["env_id"]

        def lap() -> None:
            for _ in batches:
                pool.send(*decide(pool.recv()))

        def whole_round(seconds: float) -> float:
            calls, start = len(batches), perf_counter()
            while held:
                pool.send(*decide(held.pop(0)))
            while perf_counter() - start < seconds:
                pool.send(*decide(pool.recv()))
                calls += 1
            held.extend(pool.recv() for _ in batches)
            return calls * size / (perf_counter() - start)

        def steady_round(seconds: float) -> float:
            # All are decided before any is sent, so that no env gets a head start on the clock.
            for decision in [decide(batch) for batch in held]:
                pool.send(*decision)
            rate = timed(lap, len(batches) * size)(seconds)
            held[:] = [pool.recv() for _ in batches]
            return rate

        yield whole_round if policy is None else steady_round


@contextlib.contextmanager
def progress_bar(total: float) -> Iterator[Callable[[str, float], None]]:
    """Yields `show(text, completed)`. Only a terminal gets the bar."""
    console = Console(stderr=True)
    hidden = not console.is_terminal
    # Without a thread to redraw it, which would compete with what is being timed.
    with Progress(console=console, auto_refresh=False, transient=True, disable=hidden) as bar:
        task = bar.add_task("", total=total)
        yield lambda text, done: bar.update(task, description=text, completed=done, refresh=True)


def take_turns(
    contenders: Mapping[Key, Round], seconds: float, goes_on: Callable[[int], bool]
) -> dict[Key, list[float]]:
    """Each contender's rate in each round, for as long as `goes_on(rounds so far)`.

    The order reverses every round, so that a slow period of the machine falls on all alike.
    """
    rates: dict[Key, list[float]] = {key: [] for key in contenders}
    for number in itertools.takewhile(goes_on, itertools.count()):
        for key in reversed(rates) if number % 2 else rates:
            rates[key].append(contenders[key](seconds))
    return rates
