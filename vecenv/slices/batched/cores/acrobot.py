"""Gymnasium's Acrobot: one step of Runge-Kutta on the equations of Sutton and Barto's book."""

from operator import attrgetter
from typing import Any

import numpy as np
from numpy import cos, float32, float64, ndarray, pi, sin

from vecenv.slices.batched.batch import Batch
from vecenv.slices.batched.cores.classic import Classic, Outcome, by_env, is_vector, scalar_squares
from vecenv.slices.batched.layer import Objects, Unbatchable
from vecenv.slices.batched.watch import Snapshot

_GRAVITY = 9.8


class Acrobot(Classic):
    parameters = attrgetter(
        "LINK_MASS_1", "LINK_MASS_2", "LINK_LENGTH_1", "LINK_COM_POS_1", "LINK_COM_POS_2",
        "LINK_MOI", "dt", "MAX_VEL_1", "MAX_VEL_2",
    )  # fmt: skip
    options = "AVAIL_TORQUE", "torque_noise_max", "book_or_nips"
    choices = 3
    saving, cost = 55.0, 250.0

    def __init__(self, objects: Objects, inner: None, snapshot: Snapshot) -> None:
        super().__init__(objects, inner, snapshot)
        if self.first.torque_noise_max > 0 or len(self.first.AVAIL_TORQUE) != self.choices:
            raise Unbatchable("AcrobotEnv has noise on its torques, or other torques")
        self._torques = np.array(self.first.AVAIL_TORQUE, float64)

    def ready(self, instance: Any) -> bool:
        return is_vector(instance.state, 4, float32, float64)

    def advance(self, batch: Batch, actions: ndarray, parameters: tuple) -> Outcome | None:
        torque, (*links, dt, max_spin1, max_spin2) = self._torques.take(actions), parameters
        before = np.array(self.states(batch), float64).T.copy()
        k1 = self._rates(before, torque, links)
        k2 = self._rates(before + dt / 2.0 * k1, torque, links)
        k3 = self._rates(before + dt / 2.0 * k2, torque, links)
        k4 = self._rates(before + dt * k3, torque, links)
        after = before + dt / 6.0 * (k1 + 2 * k2 + 2 * k3 + k4)
        if not np.isfinite(after).all():
            return None
        angles = after[:2]
        while (beyond := angles > pi).any():
            angles[beyond] -= 2 * pi
        while (beyond := angles < -pi).any():
            angles[beyond] += 2 * pi
        after[2] = after[2].clip(-max_spin1, max_spin1)
        after[3] = after[3].clip(-max_spin2, max_spin2)

        (cos1, cos2), (sin1, sin2) = cos(angles), sin(angles)
        high = -cos1 - cos(after[1] + after[0]) > 1.0
        observations = by_env(cos1, sin1, cos2, sin2, after[2], after[3], dtype=float32)
        rewards = [0.0 if reached else -1.0 for reached in high.tolist()]
        return Outcome(after.T.copy(), observations, rewards, high.nonzero()[0].tolist())

    def _rates(self, state: ndarray, torque: ndarray, links: list[Any]) -> ndarray:
        mass1, mass2, length, centre1, centre2, inertia = links
        angle1, angle2, spin1, spin2 = state
        squared1, squared2 = scalar_squares(state[2:])
        cos2, sin2 = cos(angle2), sin(angle2)
        reach = length**2 + centre2**2 + 2 * length * centre2 * cos2
        whole = mass1 * centre1**2 + mass2 * reach + inertia + inertia
        coupling = mass2 * (centre2**2 + length * centre2 * cos2) + inertia
        outer_force = mass2 * centre2 * _GRAVITY * cos(angle1 + angle2 - pi / 2.0)
        inner_force = (
            -mass2 * length * centre2 * squared2 * sin2
            - 2 * mass2 * length * centre2 * spin2 * spin1 * sin2
            + (mass1 * centre1 + mass2 * length) * _GRAVITY * cos(angle1 - pi / 2)
            + outer_force
        )
        drive = torque + coupling / whole * inner_force
        if self.first.book_or_nips != "nips":
            drive = drive - mass2 * length * centre2 * squared1 * sin2
        remaining = mass2 * centre2**2 + inertia - scalar_squares(coupling) / whole
        angular2 = (drive - outer_force) / remaining
        angular1 = -(coupling * angular2 + inner_force) / whole
        return np.array([spin1, spin2, angular1, angular2])
