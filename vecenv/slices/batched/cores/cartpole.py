"""Gymnasium's CartPole, to the bit: in arrays for many envs, and in Python's floats for few."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np
from numpy import float32, float64, ndarray

from vecenv.slices.batched.batch import Batch
from vecenv.slices.batched.cores.classic import InPlace, Outcome

_FEW = 12  # Up to so many envs, a loop costs less than thirty calls of NumPy.


class CartPole(InPlace):
    parameters = attrgetter(
        "gravity", "masspole", "total_mass", "length", "polemass_length", "force_mag", "tau",
        "kinematics_integrator", "x_threshold", "theta_threshold_radians", "_sutton_barto_reward",
    )  # fmt: skip
    size, choices = 4, 2
    saving, cost = 8.0, 20.0

    def __init__(self, objects: dict[int, Any], inner: Any, watched: bool) -> None:
        super().__init__(objects, inner, watched)
        env = self.first
        self._forces = np.array([-env.force_mag, env.force_mag], float64)
        self._euler = env.kinematics_integrator == "euler"
        bounds = env.x_threshold, np.inf, env.theta_threshold_radians, np.inf
        self._bounds = np.tile(bounds, len(objects))  # Broadcasting rows of four is slow.
        self._numbers = [each + 0.0 for each in (*self.parameters(env)[:5], env.tau, 4.0 / 3.0)]
        # An array with no axes costs a ufunc two thirds of what a Python float does.
        self._arrays = [*map(np.array, self._numbers)]

    def advance(self, batch: Batch, actions: ndarray) -> Outcome | None:
        before = self.gather(batch)
        angle = before[:, 2]
        move = self._move_few if len(before) <= _FEW else self._move_many
        states, fallen = move(before, self._forces[actions], np.cos(angle), np.sin(angle))
        standing, falling = (0.0, -1.0) if self.first._sutton_barto_reward else (1.0, 1.0)
        observations, rewards = states.astype(float32), [standing] * len(states)
        for row in fallen:
            if self.objects[batch.ids[row]].steps_beyond_terminated is not None:
                return None
        for row in fallen:
            self.objects[batch.ids[row]].steps_beyond_terminated, rewards[row] = 0, falling
        return Outcome(states, observations, rewards, fallen)

    def _move_many(
        self, before: ndarray, forces: ndarray, cos: ndarray, sin: ndarray
    ) -> tuple[ndarray, list[int]]:
        """The next states, and the rows of those that are out of bounds."""
        rates = np.empty(before.shape)
        rates[:, 0], rates[:, 1], rates[:, 2], rates[:, 3] = self._rates(
            self._arrays, before[:, 1], before[:, 3], forces, cos, sin
        )
        states = before + self._arrays[5] * rates
        (beyond,) = (np.abs(states.ravel()) > self._bounds[: states.size]).nonzero()
        return states, [at // 4 for at in beyond.tolist()]

    def _move_few(
        self, before: ndarray, forces: ndarray, cos: ndarray, sin: ndarray
    ) -> tuple[ndarray, list[int]]:
        numbers, tau = self._numbers, self._numbers[5]
        reach, tilt = self.first.x_threshold, self.first.theta_threshold_radians
        rows = zip(before.tolist(), forces.tolist(), cos.tolist(), sin.tolist())  # noqa: B905
        values: list[float] = []
        fallen = []
        for (place, speed, angle, spin), force, cosine, sine in rows:
            moving, linear, turning, angular = self._rates(
                numbers, speed, spin, force, cosine, sine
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
        gravity, pole_mass, mass, length, moment, tau, four_thirds = constants
        push = (force + moment * (spin * spin) * sin) / mass
        inertia = length * (four_thirds - pole_mass * (cos * cos) / mass)
        angular = (gravity * sin - cos * push) / inertia
        linear = push - moment * angular * cos / mass
        if self._euler:
            return speed, linear, spin, angular
        return speed + tau * linear, linear, spin + tau * angular, angular
