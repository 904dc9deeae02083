"""Gymnasium's CartPole, to the bit: in arrays for many envs, and in Python's floats for few."""

from collections.abc import Iterable, Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any

import numpy as np
from numpy import float32, float64, ndarray

from vecenv.slices.batched.batch import Batch
from vecenv.slices.batched.cores.classic import InPlace, Outcome
from vecenv.slices.batched.layer import Objects
from vecenv.slices.batched.parameters import PerEnv, each_env
from vecenv.slices.batched.watch import Snapshot

_FEW = 12  # Up to so many envs, a loop costs less than thirty calls of NumPy.
_SIGNS = np.array([-1.0, 1.0])  # Of the force, for each action.


class CartPole(InPlace):
    parameters = attrgetter(
        "gravity", "masspole", "total_mass", "length", "polemass_length", "tau", "force_mag",
        "x_threshold", "theta_threshold_radians",
    )  # fmt: skip
    options = "kinematics_integrator", "_sutton_barto_reward"
    size, choices = 4, 2
    saving, cost = 8.0, 20.0

    def __init__(self, objects: Objects, inner: None, snapshot: Snapshot) -> None:
        super().__init__(objects, inner, snapshot)
        self._euler = self.first.kinematics_integrator == "euler"
        self._prepared: tuple = ()
        """The parameters from which `_prepare` has made its arrays."""

    def advance(self, batch: Batch, actions: ndarray, parameters: tuple) -> Outcome | None:
        before = self.gather(batch)
        angle = before[:, 2]
        move = self._move_few if len(before) <= _FEW else self._move_many
        states, fallen = move(before, actions, np.cos(angle), np.sin(angle), parameters)
        standing, falling = (0.0, -1.0) if self.first._sutton_barto_reward else (1.0, 1.0)
        observations, rewards = states.astype(float32), [standing] * len(states)
        for row in fallen:
            if self.objects[batch.ids[row]].steps_beyond_terminated is not None:
                return None
        for row in fallen:
            self.objects[batch.ids[row]].steps_beyond_terminated, rewards[row] = 0, falling
        return Outcome(states, observations, rewards, fallen)

    def _prepare(self, parameters: tuple, count: int) -> None:
        # An array with no axes costs a ufunc two thirds of what a Python float does.
        self._arrays = [
            np.array(each.values if type(each) is PerEnv else each, float64) for each in parameters
        ]
        tau, self._force, reach, tilt = self._arrays[5:]
        self._tau, self._prepared = tau[:, None] if tau.ndim else tau, parameters
        bounds = np.full((count if reach.ndim or tilt.ndim else len(self.objects), 4), np.inf)
        bounds[:, 0], bounds[:, 2] = reach, tilt
        self._bounds = bounds.ravel()  # Broadcasting rows of four is slow.

    def _move_many(
        self, before: ndarray, actions: ndarray, cos: ndarray, sin: ndarray, parameters: tuple
    ) -> tuple[ndarray, list[int]]:
        """The next states, and the rows of those that are out of bounds."""
        if parameters is not self._prepared:
            self._prepare(parameters, len(before))
        rates, forces = np.empty(before.shape), _SIGNS.take(actions) * self._force
        rates[:, 0], rates[:, 1], rates[:, 2], rates[:, 3] = self._rates(
            self._arrays, before[:, 1], before[:, 3], forces, cos, sin
        )
        states = before + self._tau * rates
        (beyond,) = (np.abs(states.ravel()) > self._bounds[: states.size]).nonzero()
        return states, [at // 4 for at in beyond.tolist()]

    def _move_few(
        self, before: ndarray, actions: ndarray, cos: ndarray, sin: ndarray, parameters: tuple
    ) -> tuple[ndarray, list[int]]:
        own: Iterable[tuple] = repeat(parameters)
        if PerEnv in map(type, parameters):
            own = zip(*map(each_env, parameters), strict=False)
        rows = zip(before.tolist(), actions.tolist(), cos.tolist(), sin.tolist(), own)  # noqa: B905
        values: list[float] = []
        fallen = []
        for (place, speed, angle, spin), action, cosine, sine, numbers in rows:
            tau, force, reach, tilt = numbers[5:]
            moving, linear, turning, angular = self._rates(
                numbers, speed, spin, force if action else -force, cosine, sine
            )
            place, angle = place + tau * moving, angle + tau * turning
            if abs(place) > reach or abs(angle) > tilt:
                fallen.append(len(values) // 4)
            values += place, speed + tau * linear, angle, spin + tau * angular
        return np.array(values).reshape(-1, 4), fallen

    def _rates(
        self, constants: Sequence, speed: Any, spin: Any, force: Any, cos: Any, sin: Any
    ) -> tuple:
        """How fast each part of the state changes, for floats and arrays alike."""
        gravity, pole_mass, mass, length, moment, tau, _, _, _ = constants
        push = (force + moment * (spin * spin) * sin) / mass
        inertia = length * (4.0 / 3.0 - pole_mass * (cos * cos) / mass)
        angular = (gravity * sin - cos * push) / inertia
        linear = push - moment * angular * cos / mass
        if self._euler:
            return speed, linear, spin, angular
        return speed + tau * linear, linear, spin + tau * angular, angular
