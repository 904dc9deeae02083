"""Measures a policy on a fixed set of episodes."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorEnv
from rich.console import Console
from rich.progress import track

from vecenv.errors import VecEnvError
from vecenv.hosted import HostedVectorEnv
from vecenv.validation import MOST_REPEATS, whole_number
from vecenv.vector import AsyncVectorEnv


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Evaluation:
    """Entry k of each array is the episode that began with `seed + k`."""

    returns: np.ndarray
    lengths: np.ndarray

    def __repr__(self) -> str:
        count, mean = len(self.returns), self.returns.mean(0)
        if count == 1:
            return f"return {_shown(mean)} (1 episode, of {self.lengths[0]} steps)"
        margin = _students_t(count - 1) * self.returns.std(0, ddof=1) / np.sqrt(count)
        return (
            f"return {_shown(mean)} ± {_shown(margin)} (mean and 95% interval of {count} episodes, "
            f"of {self.lengths.mean():.1f} steps on average)"
        )


def evaluate(
    envs: VectorEnv, policy: Callable[..., Any], episodes: int = 100, seed: int = 0
) -> Evaluation:
    """Play exactly `episodes` episodes to their ends, episode k from `reset(seed=seed + k)`.

    The first episodes to end would be the short ones. These are chosen beforehand, so the result is
    the same for any number of envs or workers and any autoreset mode.

    `policy(observations)` returns an action for each env. If it has a parameter `episode_start`, or
    needs a second argument, it also gets a bool for each env: whether an episode begins. The envs
    are left in the middle of other episodes.

    `envs` is an `AsyncVectorEnv` or a `SyncVectorEnv`, under any wrappers that allow `reset_mask`.
    A terminal or a notebook shows a progress bar. An episode that a restart cuts short is an error.
    """
    base = getattr(envs, "unwrapped", None)
    if not isinstance(base, AsyncVectorEnv | SyncVectorEnv) or isinstance(base, HostedVectorEnv):
        raise TypeError(
            "evaluate() resets single envs with a seed, so it needs an AsyncVectorEnv of single "
            f"envs, wrapped or not; found {envs!r}."
        )
    if hasattr(base, "possible_agents"):
        raise TypeError("evaluate() sums one reward per env, and these envs have several agents.")
    episodes, seed = (
        whole_number("episodes", episodes, 1, MOST_REPEATS),
        whole_number("seed", seed, 0),
    )
    console = Console(stderr=True)
    finished = track(
        _play(envs, _with_starts(policy), episodes, seed),
        "Evaluating",
        episodes,
        console=console,
        transient=True,
        disable=not (console.is_terminal or console.is_jupyter),
    )
    _, returns, lengths = zip(*sorted(finished), strict=True)
    return Evaluation(np.array(returns), np.array(lengths))


def _play(
    envs: VectorEnv, act: Callable[[Any, np.ndarray], Any], episodes: int, seed: int
) -> Iterator[tuple[int, Any, int]]:
    """The number, return and length of each episode, as it ends.

    An env that is no longer needed plays further episodes, which are not counted.
    """
    playing, left = np.arange(envs.num_envs), episodes
    observations, _ = envs.reset(seed=seed)
    starts = np.ones(envs.num_envs, bool)
    returns: Any = 0.0
    lengths = np.zeros(envs.num_envs, int)
    while True:
        observations, rewards, terminated, truncated, info = envs.step(act(observations, starts))
        returns, lengths = returns + rewards, lengths + 1
        starts = terminated | truncated
        for env in np.flatnonzero(starts).tolist():
            if playing[env] < episodes:
                _refuse_a_restart(info, env, seed + playing.item(env))
                left -= 1
                yield playing.item(env), returns[env].copy(), lengths.item(env)
            playing[env], returns[env], lengths[env] = playing.max() + 1, 0, 0
        if not left:
            return
        if starts.any():
            seeds: Any = [seed + episode for episode in playing.tolist()]
            observations, _ = envs.reset(seed=seeds, options={"reset_mask": starts.copy()})


def _refuse_a_restart(info: dict[str, Any], env: int, seed: int) -> None:
    ending = info.get("final_info", info)
    if isinstance(ending, dict) and "restarted" in ending and ending["restarted"][env]:
        raise VecEnvError(
            f"env {env} was restarted in the episode with seed {seed}, so that has no true return. "
            "Evaluate again; the log says what failed."
        )


def _with_starts(policy: Callable[..., Any]) -> Callable[[Any, np.ndarray], Any]:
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


def _students_t(freedom: int) -> float:
    """The 97.5% quantile. With t = sqrt(freedom) * tan(a), the density is a power of cos(a)."""
    edges = np.linspace(0, np.pi / 2, 100_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return float(np.sqrt(freedom) * np.tan(np.interp(0.95 * mass[-1], mass, edges[1:])))


def _shown(value: Any) -> str:
    return np.array2string(np.asarray(value), formatter={"all": "{:.5g}".format})
