"""EnvPool's dm_env flavour."""

from typing import Any

import dm_env
import gymnasium as gym
import numpy as np

from vecenv.envpool.base import EnvPool, Rows
from vecenv.envpool.settings import PoolSettings
from vecenv.envpool.spec import Players


class DMEnvPool(EnvPool, dm_env.Environment):
    """A pool that returns a batch as one `TimeStep`, with the fields of `observation_spec()`."""

    def __init__(self, settings: PoolSettings) -> None:
        super().__init__(settings)
        try:
            self._observation_spec = self.spec.observation_spec()
            self._action_spec = self.spec.action_spec()
        except TypeError:
            self.close()
            raise
        self._has_parts = isinstance(self.spec.observation_space, gym.spaces.Dict)
        after_ids = enumerate(self._observation_spec[2:])
        self._nested = [(k, type(part)) for k, part in after_ids if hasattr(part, "_fields")]
        watch_lives = self.config.get("zero_discount_on_life_loss")
        self._lives = np.zeros(len(self), np.int32) if watch_lives else None

    def observation_spec(self) -> Any:
        return self._observation_spec

    def action_spec(self) -> Any:
        return self._action_spec

    def _own_state(self) -> dict[str, Any]:
        return {**super()._own_state(), "lives": self._lives}

    def _resume(self, own: dict[str, Any], observations: Any) -> Any:
        self._lives = own["lives"]
        return super()._resume(own, observations)

    def _present(self, batch: Rows) -> dm_env.TimeStep:
        self._truncated = batch.truncated  # `evaluate` needs it, and no discount tells it.
        step_type = np.where(batch.terminated | batch.truncated, 2, ~batch.first).astype(np.int32)
        discount = self._task.keeps_value(batch.terminated, batch.truncated)
        if self._lives is not None:
            lives = batch.info["lives"]
            discount &= batch.first | (lives == self._lives[batch.env_id])
            self._lives[batch.env_id] = lives
        parts = [*batch.observations.values()] if self._has_parts else [batch.observations]
        for place, named_tuple in self._nested:
            parts[place] = named_tuple(*parts[place].values())
        infos = [batch.info[key] for key in self._settings.info_spec]
        observation = type(self._observation_spec)(
            batch.env_id,
            Players(batch.env_id.copy()),
            *(infos + parts if self._settings.from_pixels else parts + infos),
        )
        return dm_env.TimeStep(step_type, batch.rewards, discount.astype(np.float32), observation)
