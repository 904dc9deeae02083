"""The observations and rewards of dm_control's most used domains, for a batch of envs at a time.

Results equal the suite's to the bit, so the order of the operations matters, and whether the suite
squares a scalar or an array.
"""

import sys
from typing import Any

import numpy as np
from numpy import inf, ndarray

from vecenv.slices.batched.cores.classic import lengths, scalar_squares

_XX_XZ, _XZ, _ZZ = slice(0, 3, 2), 2, 8  # In a flat rotation matrix.
_X_Z = slice(0, 3, 2)
_TENTH_AT_MARGIN = np.sqrt(-2 * np.log(0.1))


class SuiteTask:
    """Reads its parameters from `task`, which stands for those of all the slice's envs."""

    def __init__(self, task: Any) -> None:
        self.task, self.domain = task, sys.modules[type(task).__module__]

    def parts(self, data: Any, model: Any) -> dict[str, ndarray]:
        """What `finish` needs of one env, as live and contiguous views."""
        raise NotImplementedError

    def finish(self, state: ndarray) -> tuple[dict[str, ndarray], ndarray]:
        """Observations and rewards. `state` has a record for each env, with the `parts`."""
        raise NotImplementedError


def _within(values: ndarray, low: Any, high: Any) -> ndarray:
    return ((low <= values) & (values <= high)).astype(float)


def _bell(distances: ndarray) -> ndarray:
    """The suite's default tolerance: 1 at no distance, and a tenth at one margin."""
    scaled = distances * _TENTH_AT_MARGIN
    return np.exp(-0.5 * (scalar_squares(scaled) if scaled.ndim == 1 else scaled * scaled))


def _ramp(values: ndarray, goal: float, margin: float, slope: float) -> ndarray:
    """1 from the goal up, and `1 - slope` at one margin short of it."""
    return np.fmax(1 - np.maximum(goal - values, 0.0) / margin * slope, 0.0)


def _thrift(controls: ndarray) -> ndarray:
    return np.fmax(1 - controls * controls, 0.0)


def _mean(values: ndarray) -> ndarray:
    return np.add.reduce(values, 1) / values.shape[1]


def _joints(data: Any, hidden: int = 0) -> dict[str, ndarray]:
    return {"position": data.qpos[hidden:], "velocity": data.qvel}


def _speed(data: Any) -> dict[str, ndarray]:
    return {"speed": data.sensor("torso_subtreelinvel").data[0, ...]}


def _fields(state: ndarray, *names: str) -> dict[str, ndarray]:
    return {name: state[name] for name in names}


class Cheetah(SuiteTask):
    def parts(self, data: Any, model: Any) -> dict[str, ndarray]:
        return _joints(data, 1) | _speed(data)

    def finish(self, state: ndarray) -> tuple[dict[str, ndarray], ndarray]:
        goal = self.domain._RUN_SPEED
        return _fields(state, "position", "velocity"), _ramp(state["speed"], goal, goal, 1)


class Walker(SuiteTask):
    def parts(self, data: Any, model: Any) -> dict[str, ndarray]:
        torso = data.body("torso")
        upper = {"height": torso.xpos[2, ...], "upright": torso.xmat[_ZZ, ...]}
        return {"rotations": data.xmat[1:], "velocity": data.qvel} | upper | _speed(data)

    def finish(self, state: ndarray) -> tuple[dict[str, ndarray], ndarray]:
        height, speed = self.domain._STAND_HEIGHT, self.task._move_speed
        standing = _bell(np.maximum(height - state["height"], 0.0) / (height / 2))
        rewards = (3 * standing + (1 + state["upright"]) / 2) / 4
        if speed != 0:
            rewards = rewards * (5 * _ramp(state["speed"], speed, speed / 2, 0.5) + 1) / 6
        orientations = state["rotations"][:, :, _XX_XZ].reshape(len(state), -1)
        return {"orientations": orientations} | _fields(state, "height", "velocity"), rewards


class Cartpole(SuiteTask):
    def parts(self, data: Any, model: Any) -> dict[str, ndarray]:
        cart = {"cart": data.joint("slider").qpos[0, ...], "control": data.ctrl[0, ...]}
        return cart | {"poles": data.xmat[2:], "velocity": data.qvel}

    def finish(self, state: ndarray) -> tuple[dict[str, ndarray], ndarray]:
        cart, poles, velocity = state["cart"], state["poles"], state["velocity"]
        cosines = poles[:, :, _ZZ]
        position = np.empty((len(state), 1 + 2 * poles.shape[1]))
        position[:, 0], position[:, 1::2], position[:, 2::2] = cart, cosines, poles[:, :, _XZ]
        if self.task._sparse:
            upright = _within(cosines, *self.task._ANGLE_COSINE_RANGE).prod(1)
            rewards = _within(cart, *self.task._CART_RANGE) * upright
        else:
            centred = (1 + _bell(abs(cart) / 2)) / 2
            thrifty = (4 + _thrift(state["control"])) / 5
            slow = (1 + np.minimum.reduce(_bell(abs(velocity[:, 1:]) / 5), 1)) / 2
            rewards = _mean((cosines + 1) / 2) * thrifty * slow * centred
        return {"position": position, "velocity": velocity}, rewards


class FingerSpin(SuiteTask):
    _SENSORS = (
        "proximal", "distal", "proximal_velocity", "distal_velocity", "hinge_velocity",
        "touchtop", "touchbottom", "tip", "target", "spinner",
    )  # fmt: skip

    def parts(self, data: Any, model: Any) -> dict[str, ndarray]:
        sensors = {name: data.sensor(name).data for name in self._SENSORS}
        return sensors | {"radius": model.site("target").size[0, ...]}

    def observe(self, state: ndarray) -> dict[str, ndarray]:
        readings = [state[name] for name in self._SENSORS]
        tip = (state["tip"] - state["spinner"])[:, _X_Z]
        return {
            "position": np.concatenate([*readings[:2], tip], 1),
            "velocity": np.concatenate(readings[2:5], 1),
            "touch": np.log1p(np.concatenate(readings[5:7], 1)),
        }

    def finish(self, state: ndarray) -> tuple[dict[str, ndarray], ndarray]:
        spin = state["hinge_velocity"][:, 0]
        return self.observe(state), _within(spin, -inf, -self.domain._SPIN_VELOCITY)


class FingerTurn(FingerSpin):
    def finish(self, state: ndarray) -> tuple[dict[str, ndarray], ndarray]:
        observations = self.observe(state)
        target = (state["target"] - state["spinner"])[:, _X_Z]
        distance = lengths(target - observations["position"][:, 2:]) - state["radius"]
        observations |= {"target_position": target, "dist_to_target": distance}
        return observations, _within(distance, -inf, 0)


class Reacher(SuiteTask):
    def parts(self, data: Any, model: Any) -> dict[str, ndarray]:
        parts = _joints(data)
        for name in ("target", "finger"):
            parts[name] = data.geom(name).xpos[:2]
            parts[f"{name}_radius"] = model.geom(name).size[0, ...]
        return parts

    def finish(self, state: ndarray) -> tuple[dict[str, ndarray], ndarray]:
        gap, reach = state["target"] - state["finger"], state["target_radius"]
        rewards = _within(lengths(gap), 0, reach + state["finger_radius"])
        observations = {"position": state["position"], "to_target": gap}
        return observations | _fields(state, "velocity"), rewards


class BallInCup(SuiteTask):
    def parts(self, data: Any, model: Any) -> dict[str, ndarray]:
        places = {"cup": data.site("target").xpos, "ball": data.body("ball").xpos}
        sizes = {"cup_size": model.site("target").size, "radius": model.geom("ball").size[:1]}
        return _joints(data) | places | sizes

    def finish(self, state: ndarray) -> tuple[dict[str, ndarray], ndarray]:
        inside = abs(state["cup"] - state["ball"]) < state["cup_size"] - state["radius"]
        return _fields(state, "position", "velocity"), (inside[:, 0] & inside[:, 2]).astype(float)


class Hopper(SuiteTask):
    def parts(self, data: Any, model: Any) -> dict[str, ndarray]:
        heights = {name: data.body(name).xipos[2, ...] for name in ("torso", "foot")}
        touches = {name: data.sensor(f"touch_{name}").data for name in ("toe", "heel")}
        return _joints(data, 1) | _speed(data) | heights | touches | {"controls": data.ctrl}

    def finish(self, state: ndarray) -> tuple[dict[str, ndarray], ndarray]:
        standing = _within(state["torso"] - state["foot"], self.domain._STAND_HEIGHT, 2)
        if self.task._hopping:
            goal = self.domain._HOP_SPEED
            rewards = standing * _ramp(state["speed"], goal, goal / 2, 0.5)
        else:
            rewards = standing * ((_mean(_thrift(state["controls"])) + 4) / 5)
        touch = np.log1p(np.concatenate([state["toe"], state["heel"]], 1))
        return _fields(state, "position", "velocity") | {"touch": touch}, rewards


class Acrobot(SuiteTask):
    def parts(self, data: Any, model: Any) -> dict[str, ndarray]:
        arms = {name: data.body(f"{name}_arm").xmat for name in ("upper", "lower")}
        sites = {name: data.site(name).xpos for name in ("target", "tip")}
        return arms | sites | {"radius": model.site("target").size[0, ...], "velocity": data.qvel}

    def finish(self, state: ndarray) -> tuple[dict[str, ndarray], ndarray]:
        distance, radius = lengths(state["target"] - state["tip"]), state["radius"]
        if self.task._sparse:
            rewards = _within(distance, 0, radius)
        else:
            rewards = _bell(np.maximum(distance - radius, 0.0))
        parts = [state[arm][:, axis] for axis in (_XZ, _ZZ) for arm in ("upper", "lower")]
        return {"orientations": np.array(parts).T.copy()} | _fields(state, "velocity"), rewards


class Pendulum(SuiteTask):
    def parts(self, data: Any, model: Any) -> dict[str, ndarray]:
        return {"pole": data.body("pole").xmat, "velocity": data.joint("hinge").qvel}

    def finish(self, state: ndarray) -> tuple[dict[str, ndarray], ndarray]:
        orientation = state["pole"].take([_ZZ, _XZ], 1)
        rewards = _within(orientation[:, 0], self.domain._COSINE_BOUND, 1)
        return {"orientation": orientation} | _fields(state, "velocity"), rewards


class PointMass(SuiteTask):
    def parts(self, data: Any, model: Any) -> dict[str, ndarray]:
        places = {name: data.geom(name).xpos for name in ("target", "pointmass")}
        radius = model.geom("target").size[0, ...]
        return _joints(data) | places | {"radius": radius, "controls": data.ctrl}

    def finish(self, state: ndarray) -> tuple[dict[str, ndarray], ndarray]:
        distance, radius = lengths(state["target"] - state["pointmass"]), state["radius"]
        near = np.where(distance <= radius, 1.0, _bell((distance - radius) / radius))
        rewards = near * ((_mean(_thrift(state["controls"])) + 4) / 5)
        return _fields(state, "position", "velocity"), rewards


TASKS: dict[str, tuple[type[SuiteTask], str]] = {
    "dm_control.suite.cheetah.Cheetah": (Cheetah, "532ef9dd"),
    "dm_control.suite.walker.PlanarWalker": (Walker, "4b988f2a"),
    "dm_control.suite.cartpole.Balance": (Cartpole, "8ad87d75"),
    "dm_control.suite.finger.Spin": (FingerSpin, "533ad369"),
    "dm_control.suite.finger.Turn": (FingerTurn, "e6cf712b"),
    "dm_control.suite.reacher.Reacher": (Reacher, "0de00f5f"),
    "dm_control.suite.ball_in_cup.BallInCup": (BallInCup, "260d33c3"),
    "dm_control.suite.hopper.Hopper": (Hopper, "4bf2d174"),
    "dm_control.suite.acrobot.Balance": (Acrobot, "46e46a95"),
    "dm_control.suite.pendulum.SwingUp": (Pendulum, "0cac332e"),
    "dm_control.suite.point_mass.PointMass": (PointMass, "4c010121"),
}
"""By the suite's class: its batched form, and the digests of the code that this matches."""
