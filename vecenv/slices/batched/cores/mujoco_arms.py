"""Gymnasium's MuJoCo tasks that stay in one place: the inverted pendulums, Reacher and Pusher."""

from types import ModuleType
from typing import Any

import numpy as np
from numpy import ndarray

from vecenv.slices.batched.cores.classic import lengths, scalar_squares
from vecenv.slices.batched.cores.mujoco_tasks import MujocoTask, Outcome, clip


class InvertedPendulum(MujocoTask):
    hidden = 0

    def finish(self, state: ndarray, at: ndarray, motion: ndarray, actions: ndarray) -> Outcome:
        fallen = ~np.isfinite(state).all(1) | (np.abs(state[:, 1]) > 0.2)
        if not self.v5:
            return [1.0] * len(state), fallen, {}
        rewards = (1 - fallen).tolist()
        return rewards, fallen, {"reward_survive": rewards}

    def extra(self, data: Any) -> list[ndarray]:
        return []


class InvertedDoublePendulum(MujocoTask):
    hidden = 0

    def observed(self, data: Any) -> list[ndarray]:
        forces = data.qfrc_constraint[:1] if self.v5 else data.qfrc_constraint
        return [data.qpos, data.qpos[1:], data.qvel, forces]

    def extra(self, data: Any) -> list[ndarray]:
        return [data.qvel[1:3]]

    def locators(self, model: Any, data: Any) -> list[ndarray]:
        return [data.site_xpos[0]]

    def finish(self, state: ndarray, at: ndarray, motion: ndarray, actions: ndarray) -> Outcome:
        joints, (x, _, height) = self.env.model.nq, at.T
        angles, spins = state[:, 1:joints].copy(), scalar_squares(state[:, self.width :])
        state[:, 1:joints], state[:, joints : 2 * joints - 1] = np.sin(angles), np.cos(angles)
        clip(state[:, 2 * joints - 1 : self.width], -10.0, 10.0)
        distance = 0.01 * scalar_squares(x) + scalar_squares(height - 2)
        speed, fallen = 1e-3 * spins[:, 0] + 5e-3 * spins[:, 1], height <= 1
        if not self.v5:
            return 10 - distance - speed, fallen, {}
        alive = self.given.healthy_reward * ~fallen
        info = {"reward_survive": self.as_python(alive)}
        info |= {"distance_penalty": -distance, "velocity_penalty": -speed}
        return alive - distance - speed, fallen, info


class Reacher(MujocoTask):
    hidden = 0

    def __init__(self, env: Any, module: ModuleType) -> None:
        super().__init__(env, module)
        self._tip, self._target = env.data.body("fingertip").id, env.data.body("target").id

    def observed(self, data: Any) -> list[ndarray]:
        tip = data.body("fingertip").xpos[: 2 if self.v5 else 3]
        return [data.qpos[:2], data.qpos, data.qvel[:2], tip]

    def locators(self, model: Any, data: Any) -> list[ndarray]:
        return [data.xpos]

    def locate(self, gathered: ndarray) -> ndarray:
        places = gathered.reshape(len(gathered), -1, 3)
        return places[:, self._tip] - places[:, self._target]

    def motion(self, before: ndarray, at: ndarray) -> ndarray:
        return at if self.v5 else before  # What the reward is for.

    def finish(self, state: ndarray, at: ndarray, motion: ndarray, actions: ndarray) -> Outcome:
        angles, shown = state[:, :2].copy(), 2 if self.v5 else 3
        state[:, :2], state[:, 2:4] = np.cos(angles), np.sin(angles)
        state[:, self.width - shown : self.width] = at[:, :shown]
        near, control = -lengths(motion), -np.add.reduce(actions * actions, 1)
        if self.v5:
            near = near * self.given.reward_dist_weight
            control = control * self.given.reward_control_weight
        return near + control, None, {"reward_dist": near, "reward_ctrl": control}


class Pusher(MujocoTask):
    hidden = 0

    def observed(self, data: Any) -> list[ndarray]:
        places = [data.body(name).xpos for name in ("tips_arm", "object", "goal")]
        return [data.qpos[:7], data.qvel[:7], *places]

    def finish(self, state: ndarray, at: ndarray, motion: ndarray, actions: ndarray) -> Outcome:
        tip, thing, goal = state[:, 14:17], state[:, 17:20], state[:, 20:23]
        near = -lengths(thing - tip) * self.given.reward_near_weight
        placed = -lengths(thing - goal) * self.given.reward_dist_weight
        control = -np.add.reduce(actions * actions, 1) * self.given.reward_control_weight
        info = {"reward_dist": placed, "reward_ctrl": control, "reward_near": near}
        return placed + control + near, None, info


BY_MODULE: dict[str, type[MujocoTask]] = {
    "inverted_pendulum": InvertedPendulum,
    "inverted_double_pendulum": InvertedDoublePendulum,
    "reacher": Reacher,
    "pusher": Pusher,
}
