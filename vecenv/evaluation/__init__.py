"""Measures a policy on a fixed set of episodes."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import track

from vecenv.evaluation.playing import Player
from vecenv.evaluation.stacks import stack_of
from vecenv.validation import MOST_REPEATS, flag, whole_number


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Evaluation:
    """The episodes that `evaluate` played. Entry k of each field is the one seeded `seed + k`.

    It prints as the mean return, with a 95% interval by Student's t.
    """

    returns: np.ndarray
    lengths: np.ndarray
    infos: tuple[dict[str, Any], ...] = ()
    """The info of each episode's last step."""

    def __repr__(self) -> str:
        count, mean = len(self.returns), self.returns.mean(0)
        if count == 1:
            return f"return {_shown(mean)} (1 episode, of {self.lengths[0]} steps)"
        margin = students_t(count - 1) * self.returns.std(0, ddof=1) / np.sqrt(count)
        return (
            f"return {_shown(mean)} ± {_shown(margin)} (mean and 95% interval of {count} episodes, "
            f"of {self.lengths.mean():.1f} steps on average)"
        )


def evaluate(
    envs: Any,
    policy: Callable[..., Any],
    episodes: int = 100,
    seed: int = 0,
    max_steps: int | None = None,
    progress: bool = False,
) -> Evaluation:
    """Play exactly `episodes` episodes to their ends, episode k from `reset(seed=seed + k)`.

    Taking the first episodes to end would favour short ones. Here the episodes are chosen first, so
    the result is the same for any number of envs or workers and any autoreset mode. Env i plays
    episodes i, i + num_envs and so on, with the options of its automatic resets.

    The returns are the task's own. Where a wrapper records episodes, its records count, so an Atari
    game counts as a whole. Meanwhile normalisers scale no rewards, and keep their statistics.

    Args:
        envs: A vector env or pool of vecenv's, a `SyncVectorEnv` or a `DummyVecEnv`, under any
            wrappers. Reset it before you use it again.
        policy: `policy(observations)` returns an action for each env, in a pool too. If it has a
            parameter `episode_start`, or needs a second argument, it also gets a bool for each
            env: whether that env was just reset.
        episodes: How many episodes to play.
        seed: The seed of the first episode.
        max_steps: The most actions in an episode, which then counts with its return so far.
        progress: Whether to show a progress bar.

    Returns:
        Each episode's return, length and last info.

    Raises:
        VecEnvError: A restart cut an episode short.
    """
    stack, act = stack_of(envs), _with_starts(policy)
    episodes = whole_number("episodes", episodes, 1, MOST_REPEATS)
    seed = whole_number("seed", seed, 0)
    if max_steps is not None:
        max_steps = whole_number("max_steps", max_steps, 1)
    shown, console = flag("progress", progress), Console(stderr=True)
    with stack.evaluating():
        playing = Player(stack, range(seed, seed + episodes), max_steps).play(act)
        played = dict(track(playing, "Evaluating", episodes, console=console, disable=not shown))
    _, returns, lengths, infos = zip(*map(played.get, sorted(played)), strict=True)
    return Evaluation(np.array(returns, float), np.array(lengths), infos)


def _with_starts(policy: Callable[..., Any]) -> Callable[[Any, np.ndarray], Any]:
    """The policy as a function of the observations and of the flags of episodes' starts."""
    if not callable(policy):
        raise TypeError(f"policy must be a function of the observations; found {policy!r}.")
    try:
        # A torch module's own signature takes anything.
        signature = inspect.signature(getattr(policy, "forward", policy))
    except ValueError:  # A built-in has none.
        return lambda observations, _: policy(observations)
    if "episode_start" in signature.parameters:
        return lambda observations, starts: policy(observations, episode_start=starts)
    try:
        signature.bind("observations")
    except TypeError:
        return policy
    return lambda observations, _: policy(observations)


def students_t(freedom: int) -> float:
    """The 97.5% quantile of Student's t with `freedom` degrees of freedom."""
    # With t = sqrt(freedom) * tan(a), the density is a power of cos(a).
    edges = np.linspace(0, np.pi / 2, 100_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return float(np.sqrt(freedom) * np.tan(np.interp(0.95 * mass[-1], mass, edges[1:])))


def _shown(value: Any) -> str:
    return np.array2string(np.asarray(value), formatter={"all": "{:.5g}".format})
