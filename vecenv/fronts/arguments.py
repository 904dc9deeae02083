"""Checks on the arguments that the public classes share."""

import itertools
import numbers
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from vecenv.engine.core import ResetArguments
from vecenv.shm.widths import ENV_ID, checked_ids
from vecenv.validation import MOST_ENVS, env_count

Seeds = int | Sequence[int | None] | np.ndarray | None
"""The first env's seed, or a seed for each env."""
EnvChoice = int | Sequence[int] | np.ndarray | None
"""One env's id, several ids, or None for all envs."""


class EnvIds:
    """Gives a stream's ids to the caller, and checks those that come back."""

    def __init__(self, everyone: np.ndarray) -> None:
        self._everyone, self._all_ids = everyone, everyone.astype(ENV_ID)
        self._all_packed = everyone.tobytes()
        self._given = self._all_given = self._all_ids.tobytes(), everyone

    def give(self, envs: np.ndarray) -> np.ndarray:
        """The array for `info["env_id"]`."""
        if envs is self._everyone:
            self._given = self._all_given
            return self._all_ids.copy()
        ids = envs.astype(ENV_ID)
        self._given = ids.tobytes(), envs
        return ids

    def check(self, env_id: Any) -> np.ndarray:
        """The caller's ids as indices. Those that were last given out need no second check."""
        packed, envs = self._given
        alike = type(env_id) is np.ndarray and env_id.dtype == ENV_ID and env_id.ndim == 1
        if alike and env_id.tobytes() == packed:
            return envs
        envs = checked_ids(env_id, len(self._everyone))
        return self._everyone if envs.tobytes() == self._all_packed else envs


def factories(env_fns: Iterable[Callable]) -> list[Callable]:
    """The user's `env_fns` as a list, after checking that it is one of functions."""
    if callable(env_fns) or not isinstance(env_fns, Iterable):
        raise TypeError(
            f"env_fns must be a list of functions, one for each env; found {env_fns!r}."
        )
    env_count("The length of env_fns", operator.length_hint(env_fns), 0)
    listed = list(itertools.islice(env_fns, MOST_ENVS + 1))
    if len(listed) > MOST_ENVS:
        raise ValueError(f"env_fns seems endless: vecenv takes at most {MOST_ENVS:,} envs.")
    if not listed:
        raise ValueError("env_fns is empty: there must be at least one env.")
    for env, env_fn in enumerate(listed):
        if not callable(env_fn):
            raise TypeError(
                f"env_fns[{env}] must be a function that builds an env, such as "
                f"`lambda: gym.make(...)`; found {env_fn!r}."
            )
    return listed


def reset_arguments(
    seed: Seeds, options: dict[str, Any] | None, num_envs: int, envs: Sequence[int] | None = None
) -> ResetArguments:
    """Each env's seed and options. The caller's arguments are left as they are."""
    seeds = _seeds(seed, num_envs)
    if isinstance(options, dict) and "reset_mask" in options:
        if envs is not None:
            raise ValueError('Choose the envs with env_id or with options["reset_mask"], not both.')
        envs = _masked(options["reset_mask"], num_envs)
        options = {key: value for key, value in options.items() if key != "reset_mask"} or None
    chosen = range(num_envs) if envs is None else sorted(envs)
    return {env: (seeds[env], options) for env in chosen}


def options_for_each(options: Any, count: int) -> Sequence[dict[str, Any] | None]:
    """One env's autoreset options for each of `count` envs, from one value or a list."""
    each = options if isinstance(options, list | tuple) else [options] * count
    if len(each) != count:
        raise ValueError(f"A list needs options for each of {count} envs; found {len(each)}.")
    for own in each:
        if not isinstance(own, dict | None):
            raise TypeError(f"An env's options must be a dict or None; found {own!r}.")
        if own and "reset_mask" in own:
            raise ValueError('An automatic reset has no "reset_mask". Choose envs with env_id.')
    return each


def _seeds(seed: Any, num_envs: int) -> Sequence[int | None]:
    if seed is None:
        return [None] * num_envs
    if not isinstance(seed, Iterable) or getattr(seed, "ndim", 1) == 0:
        first = _seed(seed)
        return range(first, first + num_envs)
    most = 2 * num_envs + 1000  # It may be endless.
    seeds = [None if item is None else _seed(item) for item in itertools.islice(seed, most)]
    if len(seeds) != num_envs:
        found = "many more" if len(seeds) == most else len(seeds)
        raise ValueError(f"A list of seeds needs one for each of {num_envs} envs; found {found}.")
    return seeds


def _seed(seed: Any) -> int:
    if getattr(seed, "ndim", None) == 0:
        seed = seed.item()
    if not isinstance(seed, numbers.Integral):
        raise TypeError(f"A seed must be an integer or None; found {seed!r}.")
    if seed < 0:
        raise ValueError(f"A seed cannot be negative; found {seed}.")
    return int(seed)


def _masked(mask: Any, num_envs: int) -> list[int]:
    name = 'options["reset_mask"]'
    if not isinstance(mask, np.ndarray):
        raise TypeError(f"{name} must be a NumPy array; found a {type(mask).__name__}.")
    if mask.shape != (num_envs,):
        raise ValueError(f"{name} must have shape ({num_envs},); found {mask.shape}.")
    if mask.dtype != bool:
        raise TypeError(f"{name} must have dtype bool; found {mask.dtype}.")
    if not mask.any():
        raise ValueError(f"{name} selects no env: at least one entry must be True.")
    return np.flatnonzero(mask).tolist()
