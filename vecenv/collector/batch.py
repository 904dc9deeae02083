"""What `Collector.collect` returns."""

import dataclasses
from typing import Any

import numpy as np

from vecenv.collector.rollout import REWARDS, SCORES, TERMINATED, TRUNCATED, Ends
from vecenv.errors import VecEnvError
from vecenv.shm.rollouts import Arrays
from vecenv.shm.spaces import SpaceTree
from vecenv.slices.scoring import Tally


@dataclasses.dataclass(frozen=True, eq=False)
class Episodes:
    """The episodes that ended in a batch, by step and then by env, as `evaluate` counts them.

    An episode that a restart cut short has no true return, and is left out.
    """

    returns: np.ndarray
    lengths: np.ndarray
    env_ids: np.ndarray
    infos: tuple[dict[str, Any], ...]
    """The info of each episode's last step."""

    def __len__(self) -> int:
        return len(self.returns)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Batch:
    """T steps of N envs, in NumPy arrays that are the caller's to keep or change."""

    obs: Any
    """`[T + 1, N]`, nested like the space. The last row is the next batch's first."""
    actions: Any
    """`[T, N]`, nested like the space, with the dtype that the policy gave."""
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    restarted: np.ndarray
    """Marks the rows in which a restart took the place of a step. They are truncations."""
    extras: dict[str, np.ndarray]
    """`[T, N]` for each of the policy's extras."""
    state: Any
    """`[N]`, nested like `initial_state`: the state that the policy was given in the first row."""
    episodes: Episodes
    version: int
    """Which call of `collect` gave the `params` that acted, from 0."""
    _ends: Ends
    _tree: SpaceTree

    def next_obs(self) -> Any:
        """`[T, N]`: what each action led to, so the final observation where an episode ended."""
        steps, envs, _, finals = self._ends
        if finals is None:
            raise VecEnvError("next_obs() needs final observations, and this simulator keeps none.")
        arrays = [leaf.pick(self.obs)[1:].copy() for leaf in self._tree.leaves]
        for array, final in zip(arrays, finals, strict=True):
            array[steps, envs] = final
        return self._tree.join(arrays, ())

    def __repr__(self) -> str:
        steps, envs = self.rewards.shape
        episodes = len(self.episodes)
        return f"Batch({steps} steps of {envs} envs, {episodes} episodes, version {self.version})"


def make_batch(
    arrays: Arrays,
    ends: Ends,
    trees: tuple[SpaceTree, SpaceTree],
    tally: Tally,
    state: Any,
    version: int,
) -> Batch:
    """The batch of a finished rollout of all the envs, whose steps are counted in `tally`."""
    obs, actions = (
        tree.join([arrays[(name, *leaf.path)] for leaf in tree.leaves], ())
        for name, tree in zip(("obs", "actions"), trees, strict=True)
    )
    restarted = np.zeros_like(arrays[TRUNCATED])
    restarted[ends.steps, ends.envs] = [bool(info.get("restarted")) for info in ends.infos]
    return Batch(
        obs,
        actions,
        arrays[REWARDS],
        arrays[TERMINATED],
        arrays[TRUNCATED],
        restarted,
        {path[1]: array for path, array in arrays.items() if path[0] == "extras"},
        state,
        _count_episodes(arrays, ends, tally),
        version,
        ends._replace(infos=[]),
        trees[0],
    )


def _count_episodes(arrays: Arrays, ends: Ends, tally: Tally) -> Episodes:
    scores = np.where(tally.scores_in_info, arrays.get(SCORES, 0.0), arrays[REWARDS])
    truncated = arrays[TRUNCATED][ends.steps, ends.envs].tolist()
    endings = zip(ends.steps.tolist(), ends.envs.tolist(), truncated, ends.infos, strict=True)
    whole = [
        episode
        for episode in tally.add_steps(scores, sorted(endings))
        if not episode.info.get("restarted")
    ]
    envs, returns, lengths, infos = zip(*whole, strict=True) if whole else ((),) * 4
    return Episodes(np.array(returns, float), np.array(lengths, int), np.array(envs, int), infos)
