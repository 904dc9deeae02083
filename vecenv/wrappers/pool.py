"""Three of Gymnasium's vector wrappers, for a `Pool`, whose batches have other envs each time."""

from __future__ import annotations

import time
from collections import deque
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space
from gymnasium.wrappers.utils import RunningMeanStd

from vecenv.fronts.arguments import EnvChoice, Seeds, reset_arguments
from vecenv.fronts.base import StepResult
from vecenv.fronts.stack import SavesItsStack
from vecenv.pool import Pool
from vecenv.validation import whole_number

if TYPE_CHECKING:
    from typing_extensions import Self


class PoolWrapper(SavesItsStack):
    """The base of a pool's wrappers. It has the pool's methods, and `_convert`s each batch."""

    def __init__(self, pool: Pool | PoolWrapper) -> None:
        if not isinstance(pool, Pool | PoolWrapper):
            raise TypeError(
                f"vecenv's {type(self).__name__} wraps a vecenv.Pool; found {pool!r}. For a vector "
                "env, use the one in gymnasium.wrappers.vector."
            )
        if hasattr(pool, "possible_agents"):
            raise TypeError(f"{type(self).__name__} needs a row per env, and not one per agent.")
        self.pool = pool
        self._starting = np.ones(pool.num_envs, bool)
        """Whether each env's next result comes from a reset, and not from an action."""

    def async_reset(
        self, seed: Seeds = None, options: dict[str, Any] | None = None, env_id: EnvChoice = None
    ) -> None:
        self.pool.async_reset(seed, options, env_id)
        chosen = None if env_id is None else np.ravel(env_id).tolist()
        envs = list(reset_arguments(None, options, self.num_envs, chosen))
        self._starting[envs] = True
        self._forget(envs)

    def recv(self, timeout: float | None = None) -> StepResult:
        return self._take(self.pool.recv(timeout))

    def drain(self) -> StepResult:
        return self._take(self.pool.drain())

    def step(self, actions: Any, env_id: Any) -> StepResult:
        self.pool.send(actions, env_id)
        return self.recv()

    def latest_observations(self, observations: Any) -> Any:
        """What the wrapper makes of the pool's observations, without learning from them."""
        return observations

    def _take(self, batch: StepResult) -> StepResult:
        _, _, terminated, truncated, info = batch
        envs = info["env_id"]
        converted = self._convert(batch, envs, ~self._starting[envs])
        resets_next = self.autoreset_mode is AutoresetMode.NEXT_STEP
        self._starting[envs] = (terminated | truncated) & resets_next
        return converted

    def _convert(self, batch: StepResult, envs: np.ndarray, played: np.ndarray) -> StepResult:
        """Change a batch, whose rows are those of `envs`. `played` marks steps, and not resets."""
        raise NotImplementedError

    def _forget(self, envs: list[int]) -> None:
        """Drop what is known of these envs' running episodes."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "pool":
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.")
        return getattr(self.pool, name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.pool.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.pool!r})"


class RecordEpisodeStatistics(PoolWrapper):
    """Adds each finished episode's return, length and seconds to `info[stats_key]`.

    They are the arrays "r", "l" and "t", with a row for each of `info["env_id"]` and the mask
    `info["_episode"]`.

    Args:
        pool: A `Pool`, or another of these wrappers.
        buffer_length: How many episodes `return_queue`, `length_queue` and `time_queue` keep.
        stats_key: The key in the info.
    """

    def __init__(
        self, pool: Pool | PoolWrapper, buffer_length: int = 100, stats_key: str = "episode"
    ) -> None:
        super().__init__(pool)
        kept = whole_number("buffer_length", buffer_length, 0)
        self._key = stats_key
        self.episode_count = 0
        self.return_queue: deque[Any] = deque(maxlen=kept)
        self.length_queue: deque[int] = deque(maxlen=kept)
        self.time_queue: deque[float] = deque(maxlen=kept)
        self._returns = np.zeros(pool.num_envs)
        self._lengths = np.zeros(pool.num_envs, int)
        self._began = np.full(pool.num_envs, time.time())

    def _convert(self, batch: StepResult, envs: np.ndarray, played: np.ndarray) -> StepResult:
        _, rewards, terminated, truncated, info = batch
        if rewards.ndim > self._returns.ndim:  # Each reward is a vector.
            self._returns = np.zeros((self.num_envs, *rewards.shape[1:]))
        self._forget(envs[~played])
        self._returns[envs[played]] += rewards[played]
        self._lengths[envs[played]] += 1
        ended = terminated | truncated
        if not ended.any():
            return batch
        if self._key in info:
            raise ValueError(
                f"The envs' infos already have the key {self._key!r}. Pass another stats_key."
            )
        seconds = np.round(time.time() - self._began[envs], 6)
        statistics = {"r": self._returns[envs], "l": self._lengths[envs], "t": seconds}
        queues: tuple[deque[Any], ...] = self.return_queue, self.length_queue, self.time_queue
        for column, queue in zip(statistics.values(), queues, strict=True):
            column[~ended] = 0
            queue.extend(column[ended])
        info[self._key], info[f"_{self._key}"] = statistics, ended
        self.episode_count += int(ended.sum())
        self._forget(envs[ended])
        return batch

    def _forget(self, envs: Any) -> None:
        self._returns[envs], self._lengths[envs], self._began[envs] = 0, 0, time.time()


class NormalizeObservation(PoolWrapper):
    """Scales observations, and `info["final_obs"]`, by a running mean and variance, `obs_rms`.

    Set `update_running_mean` to False to freeze the statistics.

    Args:
        pool: A `Pool` whose observations are a `Box`, or another of these wrappers.
        epsilon: Is added to the variance, so that no division is by zero.
    """

    def __init__(self, pool: Pool | PoolWrapper, epsilon: float = 1e-8) -> None:
        super().__init__(pool)
        space = pool.single_observation_space
        if not isinstance(space, Box):
            raise TypeError(f"NormalizeObservation needs a Box of observations; found {space}.")
        self.epsilon, self.update_running_mean = _checked_epsilon(epsilon), True
        self.obs_rms = RunningMeanStd(shape=space.shape, dtype=np.result_type(space.dtype, "f4"))
        self.single_observation_space = Box(-np.inf, np.inf, space.shape, np.float32)
        self.observation_space = batch_space(self.single_observation_space, pool.batch_size)

    def _convert(self, batch: StepResult, envs: np.ndarray, played: np.ndarray) -> StepResult:
        observations, rewards, terminated, truncated, info = batch
        if self.update_running_mean and len(envs):
            self.obs_rms.update(observations)
        for row in np.flatnonzero(info.get("_final_obs", ())):
            info["final_obs"][row] = self.latest_observations(info["final_obs"][row])
        return self.latest_observations(observations), rewards, terminated, truncated, info

    def latest_observations(self, observations: np.ndarray) -> np.ndarray:
        spread = np.sqrt(self.obs_rms.var + self.epsilon)
        return ((observations - self.obs_rms.mean) / spread).astype(np.float32)


class NormalizeReward(PoolWrapper):
    """Scales rewards by the running variance of each env's discounted return, `return_rms`.

    Set `update_running_mean` to False to freeze the statistics.

    Args:
        pool: A `Pool`, or another of these wrappers.
        gamma: The discount of the return.
        epsilon: Is added to the variance, so that no division is by zero.
    """

    def __init__(
        self, pool: Pool | PoolWrapper, gamma: float = 0.99, epsilon: float = 1e-8
    ) -> None:
        super().__init__(pool)
        if not 0 <= gamma <= 1:
            raise ValueError(f"gamma must be from 0 to 1; found {gamma!r}.")
        self.gamma, self.epsilon = gamma, _checked_epsilon(epsilon)
        self.update_running_mean = True
        self.return_rms = RunningMeanStd(shape=())
        self._returns = np.zeros(pool.num_envs, np.float32)

    def _convert(self, batch: StepResult, envs: np.ndarray, played: np.ndarray) -> StepResult:
        observations, rewards, terminated, truncated, info = batch
        if rewards.ndim > 1:
            raise ValueError(f"NormalizeReward needs scalar rewards; found {rewards.shape[1:]}.")
        # Gymnasium's formula, so that its hyperparameters carry over.
        acting = envs[played]
        carried = self._returns[acting] * self.gamma * (1 - terminated[played])
        self._returns[acting] = carried + rewards[played]
        if self.update_running_mean and len(acting):
            self.return_rms.update(self._returns[acting])
        if self.autoreset_mode is AutoresetMode.SAME_STEP:
            self._forget(envs[terminated | truncated])
        scaled = rewards / np.sqrt(self.return_rms.var + self.epsilon)
        return observations, scaled, terminated, truncated, info

    def _forget(self, envs: Any) -> None:
        self._returns[envs] = 0


def _checked_epsilon(epsilon: float) -> float:
    if not epsilon > 0:
        raise ValueError(f"epsilon must be positive; found {epsilon!r}.")
    return epsilon
