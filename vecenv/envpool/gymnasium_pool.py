"""EnvPool's Gymnasium flavour."""

import warnings
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from vecenv.envpool.base import EnvPool, Rows
from vecenv.envpool.settings import PoolSettings
from vecenv.fronts.arguments import EnvChoice


class GymnasiumEnvPool(EnvPool, VectorEnv, gym.Env):  # type: ignore[misc]
    """A pool that returns (observations, rewards, terminated, truncated, info).

    As in EnvPool, it is both a `VectorEnv` and an `Env`, so wrappers of either kind accept it, and
    `observation_space` and `action_space` are those of one env.
    """

    is_vector_env = True

    def __init__(self, settings: PoolSettings) -> None:
        if settings.config.get("zero_discount_on_life_loss"):
            message = "zero_discount_on_life_loss has no effect: only make_dm returns discounts."
            warnings.warn(message, stacklevel=3)
        super().__init__(settings)
        self.metadata = {"render_modes": ["rgb_array"], "autoreset_mode": AutoresetMode.NEXT_STEP}
        self.observation_space = self.single_observation_space = self.spec.observation_space
        self.action_space = self.single_action_space = self.spec.action_space

    def reset(
        self,
        env_id: EnvChoice = None,
        *,
        seed: object = None,
        options: dict[str, Any] | None = None,
    ) -> Any:
        """Reset the envs in `env_id` or `options["reset_mask"]`, or all; return their rows."""
        if seed is not None:
            warnings.warn(
                "reset(seed=...) is ignored, as in EnvPool; pass it to make.", stacklevel=2
            )
        options = options or {}
        if unknown := set(options) - {"reset_mask"}:
            raise ValueError(f"The only reset option is 'reset_mask', not {sorted(unknown)}.")
        if options.get("reset_mask") is not None:
            if env_id is not None:
                raise ValueError("Pass env_id or options['reset_mask'], not both.")
            mask = np.asarray(options["reset_mask"], bool)
            if mask.shape != (len(self),) or not mask.any():
                raise ValueError(
                    f"reset_mask must have shape ({len(self)},) and select an env; found {mask}."
                )
            env_id = np.flatnonzero(mask)
        return super().reset(env_id)

    def _as_reset(self, presented: Any, return_info: bool) -> Any:
        return presented[0], presented[-1]  # As in EnvPool 1.2, whatever `return_info` says.

    def _present(self, batch: Rows) -> tuple:
        info = {
            "env_id": batch.env_id,
            "players": {"env_id": batch.env_id.copy()},
            **batch.info,
            "elapsed_step": batch.elapsed_step,
        }
        return batch.observations, batch.rewards, batch.terminated, batch.truncated, info
