"""Box2D: Gymnasium's envs. As in EnvPool, a v2 id is the same task as v3."""

from typing import Any

import gymnasium as gym

from vecenv.envpool.tasks.packaged import PackagedTask, unbounded

_TWO_VERSIONS = ("CarRacing", "LunarLander", "LunarLanderContinuous")
IDS = {
    **{f"{name}-v{version}": f"{name}-v3" for name in _TWO_VERSIONS for version in (2, 3)},
    **{name: name for name in ("BipedalWalker-v3", "BipedalWalkerHardcore-v3")},
}


class Box2DTask(PackagedTask):
    needs = ("Box2D", "box2d")

    def __init__(self, task_id: str, options: dict[str, Any]) -> None:
        spec = gym.spec(IDS[task_id])
        defaults: dict[str, Any] = {
            "max_episode_steps": spec.max_episode_steps,
            "reward_threshold": spec.reward_threshold,
        }
        if "Walker" in task_id:
            defaults["hardcore"] = "Hardcore" in task_id
        super().__init__(task_id, spec.id, defaults, options)

    def observation_space(self, space: gym.Space) -> gym.Space:
        return space if "CarRacing" in self.id else unbounded(space)
