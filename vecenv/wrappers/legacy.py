"""The adapter for code written for gym 0.26 to Gymnasium 0.29."""

from __future__ import annotations

from collections.abc import Mapping
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import iterate

from vecenv.fronts.arguments import EnvChoice
from vecenv.fronts.base import StepResult
from vecenv.fronts.infos import batched
from vecenv.fronts.stack import SavesItsStack
from vecenv.shm.records import Infos
from vecenv.slices.foreign import info_row
from vecenv.vector import AsyncVectorEnv

if TYPE_CHECKING:
    from typing_extensions import Self


class LegacyAutoreset(SavesItsStack, VectorWrapper):
    """Ends episodes as the vector envs of gym 0.26 to Gymnasium 0.29 did.

    An env is reset in the step that ends its episode. That step's info has `final_observation` and
    `final_info`: object arrays with an observation and a dict for each env that ended, and None for
    the others. Their masks are `_final_observation` and `_final_info`.

    Numbers in `final_info` are NumPy scalars, as is `info["episode"]["r"]`, where 0.29's wrapper
    gave an array of length 1. The rest of the info is batched as in Gymnasium 1.x, so a nested dict
    is a dict of arrays.

    Args:
        env: A `vecenv.AsyncVectorEnv` in any autoreset mode, or any vector env in same-step mode.
            Same-step mode is faster, since the resets need no second trip to the workers.
    """

    def __init__(self, env: VectorEnv) -> None:
        if not isinstance(env, VectorEnv):
            raise TypeError(f"LegacyAutoreset wraps a vector env; found {env!r}.")
        if isinstance(env, LegacyAutoreset):
            raise TypeError("These envs already have a LegacyAutoreset wrapper.")
        super().__init__(env)
        # Gymnasium's classes may share one metadata dict, so their attribute is the safer guide.
        mode = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode"))
        self._same_step = mode is AutoresetMode.SAME_STEP
        if not (self._same_step or isinstance(env, AsyncVectorEnv)):
            raise ValueError(
                f"LegacyAutoreset cannot reset single envs through a {type(env).__name__}. Put it "
                "straight around vecenv's AsyncVectorEnv, or build the envs with "
                "autoreset_mode=AutoresetMode.SAME_STEP."
            )

    @property  # type: ignore[misc]
    def metadata(self) -> dict[str, Any]:  # type: ignore[override]
        return {**self.env.metadata, "autoreset_mode": AutoresetMode.SAME_STEP}

    @property
    def autoreset_mode(self) -> AutoresetMode:
        return AutoresetMode.SAME_STEP

    def step(self, actions: Any) -> StepResult:
        return self._convert(*self.env.step(actions))

    def step_wait(self, timeout: float | None = None) -> StepResult:
        return self._convert(*self.env.step_wait(timeout))  # type: ignore[attr-defined]

    def _convert(
        self, observations: Any, rewards: Any, terminated: Any, truncated: Any, info: dict[str, Any]
    ) -> StepResult:
        ended = terminated | truncated
        envs = np.asarray(ended).nonzero()[0].tolist()  # After a policy, `any` takes longer.
        if not envs:
            return observations, rewards, terminated, truncated, info
        final_infos = np.empty(self.num_envs, object)  # Of None.
        if self._same_step:
            info = dict(info)
            final_observations, ending = info.pop("final_obs"), info["final_info"]
            del info["_final_obs"]
        else:
            final_observations = final_infos.copy()
            for env, observation in enumerate(iterate(self.observation_space, observations)):
                if ended[env]:
                    final_observations[env] = deepcopy(observation)
            ending = info
            observations, starting = self.env.reset(options={"reset_mask": ended})
            each = {
                env: info_row(starting if end else ending, env, self.num_envs)
                for env, end in enumerate(ended)
            }
            info = batched(Infos(self.num_envs, [], each))
        for env in envs:
            final_infos[env] = info_row(ending, env, self.num_envs)
        info["final_observation"], info["_final_observation"] = final_observations, ended
        info["final_info"], info["_final_info"] = final_infos, ended.copy()
        return observations, rewards, terminated, truncated, info

    def set_state(self, state: Mapping[str, Any], env_id: EnvChoice = None) -> Any:
        return self.env.set_state(state, env_id)  # type: ignore[attr-defined]

    def __getattr__(self, name: str) -> Any:
        """Pass on `call`, `get_attr`, `step_async` and the like, as the old wrappers did."""
        if name.startswith("_") or name == "env":
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.")
        return getattr(self.env, name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
