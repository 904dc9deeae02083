"""Meta-World, from its package. As in EnvPool, each reset draws new places for object and goal."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from vecenv.envpool.tasks.packaged import Conversion, PackagedTask, unbounded
from vecenv.envpool.tasks.task import MUJOCO_VIEW, camel_case

# In the order of `info["task_id"]`.
_NAMES = """
    assembly basketball bin-picking box-close button-press-topdown button-press-topdown-wall
    button-press button-press-wall coffee-button coffee-pull coffee-push dial-turn disassemble
    door-close door-lock door-open door-unlock hand-insert drawer-close drawer-open faucet-open
    faucet-close hammer handle-press-side handle-press handle-pull-side handle-pull lever-pull
    pick-place-wall pick-out-of-hole pick-place plate-slide plate-slide-side plate-slide-back
    plate-slide-back-side peg-insert-side peg-unplug-side soccer stick-push stick-pull push
    push-wall push-back reach reach-wall shelf-place sweep-into sweep window-open window-close
"""
IDS = {f"MetaWorld/{camel_case(name.replace('-', '_'))}-v3": name for name in _NAMES.split()}

_SCORES = (
    *("success", "near_object", "grasp_success", "grasp_reward"),
    *("in_place_reward", "obj_to_target", "unscaled_reward"),
)


class MetaWorldTask(PackagedTask):
    needs = ("metaworld", "metaworld")

    def __init__(self, task_id: str, options: dict[str, Any]) -> None:
        defaults = {"max_episode_steps": 500, "reward_threshold": 10.0, "frame_stack": 1}
        spec = EnvSpec(task_id, f"{__name__}:Sawyer", kwargs={"name": IDS[task_id]})
        super().__init__(task_id, spec, defaults | {"partially_observable": True}, options)
        self.info_spec = {**dict.fromkeys(_SCORES, (np.float64, ())), "task_id": (np.int32, ())}
        self.view_options = MUJOCO_VIEW

    def observation_space(self, space: gym.Space) -> gym.Space:
        return unbounded(space)


class Sawyer(Conversion):
    """One Meta-World task, whose every reset draws new places for the object and the goal."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 80}  # noqa: RUF012

    def __init__(self, name: str, partially_observable: bool = True, **arguments: Any) -> None:
        import metaworld

        env = metaworld.ALL_V3_ENVIRONMENTS[f"{name}-v3"](**arguments)
        # Its public way in, `set_task`, would fix the places for good.
        env._set_task_called, env._freeze_rand_vec, env.seeded_rand_vec = True, False, True
        env._partially_observable = bool(partially_observable)
        del env.sawyer_observation_space  # Steps clip to it, and it was cached with a goal of zero.
        env.max_path_length = float("inf")
        super().__init__(env)
        self._task_id = _NAMES.split().index(name)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        env: Any = self.env
        if seed is not None:
            env.seed(seed)  # Its `reset` ignores one.
        observation, _ = env.reset(options=options)
        _, info = env.evaluate_state(observation, np.zeros(4))
        return observation, self.info(observation, info)

    def info(self, observation: Any, info: dict[str, Any]) -> dict[str, Any]:
        return {key: float(info[key]) for key in _SCORES} | {"task_id": self._task_id}
