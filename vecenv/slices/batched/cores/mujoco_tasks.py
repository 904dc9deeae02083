"""Gymnasium's MuJoCo locomotion tasks, for a batch of envs at a time.

Results equal Gymnasium's to the bit, so the order of each sum and the dtype of each term matter.
"""

from collections.abc import Callable
from operator import attrgetter
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from vecenv.slices.batched.cores.classic import lengths

Outcome = tuple[Any, np.ndarray | None, dict[str, Any]]
"""Rewards, terminations (None for none) and infos."""

_WEIGHTS = (
    "forward_reward_weight", "ctrl_cost_weight", "contact_cost_weight", "healthy_reward",
    "reward_dist_weight", "reward_control_weight", "reward_near_weight",
)  # fmt: skip
_total = np.add.reduce
_all = np.logical_and.reduce


class Holder(NamedTuple):
    """Where one env's parameters are."""

    env: Any
    options: Any


class MujocoTask:
    """Reads its options from `env`, which stands for all the envs, and its numbers from `given`.

    The slice gathers the `observed` and then the `extra` arrays of each env into one row of
    `state`. A task clips `state` in place, and its first `width` columns are the observations.
    """

    hidden = 1
    """How many leading positions are left out of observations, unless they are asked for."""
    forces = False
    """Whether the task reads the contact forces, which cost a further call into MuJoCo."""

    def __init__(self, env: Any, module: ModuleType) -> None:
        """`module` has Gymnasium's class."""
        self.env, self.v5 = env, module.__name__.endswith("v5")
        self._names = [name for name in _WEIGHTS if f"_{name}" in vars(env)]
        names = (f"env._{name}" for name in self._names)
        self.read_parameters: Callable[[Holder], tuple]
        self.read_parameters = attrgetter("env.frame_skip", "options.timestep", *names)
        self.given: Any = None
        """The parameters of the envs in this step, each one number or a `PerEnv`."""
        self._numpy_reward = type(getattr(env, "_healthy_reward", 0)) is np.float64
        hides = self.hidden and env._exclude_current_positions_from_observation
        self.skipped = self.hidden if hides else 0
        self.width = sum(view.size for view in self.observed(env.data))
        self.exact = (self.width,) == env.observation_space.shape
        self.exact &= type(getattr(env, "_terminate_when_unhealthy", True)) is bool
        self.velocities = slice(
            env.model.nq - self.skipped, env.model.nq + env.model.nv - self.skipped
        )

    def take(self, parameters: tuple) -> None:
        """Make `given` from what `read_parameters` has read."""
        frames, timestep, *weights = parameters
        named = dict(zip(self._names, weights, strict=True))
        self.given = SimpleNamespace(frames=frames, dt=timestep * frames, **named)

    def observed(self, data: Any) -> list[np.ndarray]:
        return [data.qpos[self.skipped :], data.qvel]

    def extra(self, data: Any) -> list[np.ndarray]:
        return [data.qpos[:3]]

    def locators(self, model: Any, data: Any) -> list[np.ndarray]:
        """What `locate` needs of an env, as live views."""
        return [data.qpos[:2]]

    def locate(self, gathered: np.ndarray) -> np.ndarray:
        """The x and y whose change is the velocity."""
        return gathered

    def motion(self, before: np.ndarray, at: np.ndarray) -> np.ndarray:
        """What `finish` is given of the places before and after the step."""
        return ((at - before).T / self.given.dt).T

    def finish(
        self, state: np.ndarray, at: np.ndarray, velocity: np.ndarray, actions: np.ndarray
    ) -> Outcome:
        raise NotImplementedError

    def control_cost(self, actions: np.ndarray) -> np.ndarray:
        return self.given.ctrl_cost_weight * _total(actions * actions, 1)

    def survival(self, healthy: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """The reward for being healthy, and the terminations."""
        ends = self.env._terminate_when_unhealthy
        paid = healthy if self.v5 else (healthy | bool(ends)).astype(float)
        return paid * self.given.healthy_reward, ~healthy if ends else None

    def as_python(self, alive: np.ndarray) -> Any:
        """The reward for being healthy as the env's info has it: some compute it without NumPy."""
        return alive if self._numpy_reward else alive.tolist()


def _inside(values: np.ndarray, bounds: Any) -> np.ndarray:
    return (bounds[0] < values) & (values < bounds[1])


def clip(values: np.ndarray, low: float | None, high: float | None) -> np.ndarray:
    """np.clip in place, without its Python wrappers. None is no bound."""
    if low is not None:
        np.maximum(values, low, out=values)
    if high is not None:
        np.minimum(values, high, out=values)
    return values


def _place(xy: np.ndarray) -> dict[str, np.ndarray]:
    return {"x_position": xy[:, 0], "y_position": xy[:, 1]}


def _motion(xy: np.ndarray, velocity: np.ndarray) -> dict[str, np.ndarray]:
    return {
        "distance_from_origin": lengths(xy),
        "x_velocity": velocity[:, 0],
        "y_velocity": velocity[:, 1],
    }


class HalfCheetah(MujocoTask):
    def extra(self, data: Any) -> list[np.ndarray]:
        return []

    def finish(
        self, state: np.ndarray, at: np.ndarray, velocity: np.ndarray, actions: np.ndarray
    ) -> Outcome:
        speed = velocity[:, 0]
        forward, control = self.given.forward_reward_weight * speed, self.control_cost(actions)
        name = "reward_forward" if self.v5 else "reward_run"
        info = {"x_position": at[:, 0], "x_velocity": speed, name: forward, "reward_ctrl": -control}
        return forward - control, None, info


class Swimmer(HalfCheetah):
    hidden = 2

    def finish(
        self, state: np.ndarray, at: np.ndarray, velocity: np.ndarray, actions: np.ndarray
    ) -> Outcome:
        forward, control = (
            self.given.forward_reward_weight * velocity[:, 0],
            self.control_cost(actions),
        )
        moved = _place(at) | _motion(at, velocity)
        if self.v5:
            info = {**moved, "reward_forward": forward, "reward_ctrl": -control}
        else:
            info = {
                "reward_fwd": forward,
                "reward_ctrl": -control,
                **moved,
                "forward_reward": forward,
            }
        return forward - control, None, info


class Walker2d(MujocoTask):
    def __init__(self, env: Any, module: ModuleType) -> None:
        super().__init__(env, module)
        # Health is one range for each of some columns, starting with the height.
        ranges = np.array(self.ranges(), float)
        self.exact &= not np.isnan(ranges).any()  # NumPy makes NaN of None, which the env refuses.
        self._low, self._high = ranges[:, 0].copy(), ranges[:, 1].copy()
        self._checked = slice(1 - self.skipped, 1 - self.skipped + len(ranges))
        if self.v5:
            usual = self.read_parameters
            self.read_parameters = lambda holder: (*usual(holder), holder.env.init_qpos[1])
            self._names.append("start_height")

    def ranges(self) -> list[Any]:
        return [self.env._healthy_z_range, self.env._healthy_angle_range]

    def extra(self, data: Any) -> list[np.ndarray]:
        return []

    def finish(
        self, state: np.ndarray, at: np.ndarray, velocity: np.ndarray, actions: np.ndarray
    ) -> Outcome:
        checked = state[:, self._checked]
        alive, terminated = self.survival(_all(_inside(checked, (self._low, self._high)), 1))
        clip(state[:, self.velocities], -10.0, 10.0)
        speed = velocity[:, 0]
        forward, control = self.given.forward_reward_weight * speed, self.control_cost(actions)
        info: dict[str, Any] = {"x_position": at[:, 0], "x_velocity": speed}
        if self.v5:
            height = at[:, 1] - self.given.start_height
            info = {"x_position": at[:, 0], "z_distance_from_origin": height, "x_velocity": speed}
            info |= {"reward_forward": forward, "reward_ctrl": -control}
            info["reward_survive"] = self.as_python(alive) if type(self) is Hopper else alive
        return forward + alive - control, terminated, info


class Hopper(Walker2d):
    def ranges(self) -> list[Any]:
        (height, angle), usual = super().ranges(), self.env._healthy_state_range
        both = max(angle[0], usual[0]), min(angle[1], usual[1])
        return [height, both] + [usual] * (self.width + self.skipped - 3)


class Ant(MujocoTask):
    hidden = 2

    def __init__(self, env: Any, module: ModuleType) -> None:
        self.forces = module.__name__.endswith("v5") or bool(env._use_contact_forces)
        super().__init__(env, module)

    def observed(self, data: Any) -> list[np.ndarray]:
        shown = self.env._include_cfrc_ext_in_observation if self.v5 else self.forces
        return super().observed(data) + ([data.cfrc_ext[int(self.v5) :]] if shown else [])

    def extra(self, data: Any) -> list[np.ndarray]:
        return super().extra(data) + ([data.cfrc_ext] if self.forces else [])

    def locators(self, model: Any, data: Any) -> list[np.ndarray]:
        return [data.body(self.env._main_body if self.v5 else "torso").xpos[:2]]

    def finish(
        self, state: np.ndarray, at: np.ndarray, velocity: np.ndarray, actions: np.ndarray
    ) -> Outcome:
        env, width, joints = self.env, self.width, self.velocities.stop
        root, (low, high) = state[:, width : width + 3], env._healthy_z_range
        finite = _all(np.isfinite(state[:, :joints]), 1) & _all(np.isfinite(root), 1)
        alive, terminated = self.survival(finite & (low <= root[:, 2]) & (root[:, 2] <= high))
        costs = control = self.control_cost(actions)
        if self.forces:
            clip(state[:, joints:width], *env._contact_force_range)
            forces = clip(state[:, width + 3 :], *env._contact_force_range)
            contact = self.given.contact_cost_weight * _total(forces * forces, 1)
            costs = control + contact
        if self.v5:
            forward, xy = velocity[:, 0] * self.given.forward_reward_weight, root[:, :2]
            info = _place(xy) | _motion(xy, velocity) | {"reward_forward": forward}
            info |= {"reward_ctrl": -control, "reward_contact": -contact, "reward_survive": alive}
        else:
            forward, reported = velocity[:, 0], contact if self.forces else control
            info = {"reward_forward": forward, "reward_ctrl": -reported}
            info["reward_survive"] = self.as_python(alive)
            info |= _place(at) | _motion(at, velocity) | {"forward_reward": forward}
        return forward + alive - costs, terminated, info


_MOMENTS: tuple[Callable[[np.ndarray, np.ndarray], np.ndarray], ...] = (
    lambda masses, places: np.einsum("nb,nbj->nj", masses, places),
    lambda masses, places: _total(masses[:, :, None] * places, 1),
)


class Humanoid(MujocoTask):
    hidden = 2
    forces = True

    def __init__(self, env: Any, module: ModuleType) -> None:
        super().__init__(env, module)
        # Gymnasium's versions sum the centre of mass in different ways. Find the one in use.
        self._bodies = bodies = env.model.nbody
        trials = np.random.default_rng(0).uniform(size=(8, 4 * bodies))
        expected = [
            module.mass_center(
                SimpleNamespace(body_mass=trial[3 * bodies :].copy()),
                SimpleNamespace(xipos=trial[: 3 * bodies].reshape(-1, 3).copy()),
            )
            for trial in trials
        ]
        for self._moments in _MOMENTS:
            if np.array_equal(self.locate(trials), expected):
                return
        self.exact = False

    def observed(self, data: Any) -> list[np.ndarray]:
        parts = {"cinert": 1, "cvel": 1, "qfrc_actuator": 6, "cfrc_ext": 1}  # What v5 leaves out.
        return super().observed(data) + [
            getattr(data, name)[start if self.v5 else 0 :]
            for name, start in parts.items()
            if not self.v5 or getattr(self.env, f"_include_{name}_in_observation") is True
        ]

    def extra(self, data: Any) -> list[np.ndarray]:
        more = [data.ten_length, data.ten_velocity, data.cfrc_ext] if self.v5 else []
        return [*super().extra(data), *more, data.ctrl]

    def locators(self, model: Any, data: Any) -> list[np.ndarray]:
        return [data.xipos, model.body_mass]

    def locate(self, gathered: np.ndarray) -> np.ndarray:
        places, masses = gathered[:, : -self._bodies], gathered[:, -self._bodies :]
        moments = self._moments(masses, places.reshape(len(gathered), -1, 3))
        return moments[:, :2] / _total(masses, 1, keepdims=True)

    def finish(
        self, state: np.ndarray, at: np.ndarray, velocity: np.ndarray, actions: np.ndarray
    ) -> Outcome:
        env, motors = self.env, actions.shape[1]
        extra, controls = state[:, self.width : -motors], state[:, -motors:]
        alive, terminated = self.survival(_inside(extra[:, 2], env._healthy_z_range))
        forward = self.given.forward_reward_weight * velocity[:, 0]
        control = self.control_cost(controls)  # Not the actions: MuJoCo may have zeroed these.
        if not self.v5:
            info = {"reward_linvel": forward, "reward_quadctrl": -control}
            info["reward_alive"] = self.as_python(alive)
            info |= _place(at) | _motion(at, velocity) | {"forward_reward": forward}
            return forward + alive - control, terminated, info
        n = env.model.ntendon
        xy, tendons, forces = extra[:, :2], extra[:, 3 : 3 + 2 * n], extra[:, 3 + 2 * n :]
        contact = self.given.contact_cost_weight * _total(forces * forces, 1)
        clip(contact, *env._contact_cost_range)
        info = _place(xy) | {"tendon_length": tendons[:, :n], "tendon_velocity": tendons[:, n:]}
        info |= _motion(xy, velocity) | {"reward_survive": alive, "reward_forward": forward}
        info |= {"reward_ctrl": -control, "reward_contact": -contact}
        return forward + alive - (control + contact), terminated, info


BY_MODULE: dict[str, type[MujocoTask]] = {
    "half_cheetah": HalfCheetah,
    "swimmer": Swimmer,
    "walker2d": Walker2d,
    "hopper": Hopper,
    "ant": Ant,
    "humanoid": Humanoid,
}
