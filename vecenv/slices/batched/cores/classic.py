"""What Gymnasium's classic control shares, and the smaller envs. Resets are the envs' own.

Results equal Gymnasium's to the bit, so the order of the operations and the dtype of each term
matter.
"""

import math
from collections.abc import Iterable
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Discrete
from numpy import float32, float64, ndarray

from vecenv.shm.channel import ACTIVITY
from vecenv.slices.batched.batch import STEPPING, Batch, Column, stacked
from vecenv.slices.batched.cores.core import Core
from vecenv.slices.batched.layer import Objects, Unbatchable
from vecenv.slices.batched.parameters import Parameters
from vecenv.slices.batched.watch import Snapshot, Watch

_state_form = attrgetter("state.__class__", "state.shape", "state.dtype")


class Outcome(NamedTuple):
    states: Column
    observations: ndarray
    rewards: Column
    terminated: Iterable[int]
    """The rows of the envs that terminated."""


class Classic(Core):
    kind = "classic"
    parameters: attrgetter
    """Reads the numbers that `advance` is given, which may differ from env to env."""
    options: tuple[str, ...] = ()
    """The attributes that must be the same in all the envs."""
    choices = 0
    """How many discrete actions there are. With none, an action is one float."""

    def __init__(self, objects: Objects, inner: None, snapshot: Snapshot) -> None:
        super().__init__(objects, inner, snapshot)
        self._valid = frozenset(range(self.choices))
        if not self.common[-1]:
            raise Unbatchable(f"{type(self.first).__name__} has another action space")
        self._parameters = Parameters(
            objects, self.parameters, self.watcher, type(self.first).__name__
        )

    def settings(self, instance: Any, watch: Watch) -> tuple:
        options = [watch.get(instance, name) for name in self.options]
        return *options, not self.choices or self._has_stock_actions(instance, watch)

    def _has_stock_actions(self, instance: Any, watch: Watch) -> bool:
        space = watch.get(instance, "action_space")
        return type(space) is Discrete and bool(space.start == 0 and space.n == self.choices)

    def review(self) -> None:
        self._parameters.of([*self.objects])

    def from_integers(self, actions: list[int]) -> ndarray | None:
        return np.array(actions) if self.choices else None

    def _accepts(self, actions: ndarray) -> bool:
        if not self.choices:
            return actions.shape[1:] == (1,) and actions.dtype in (float32, float64)
        integers = actions.ndim == 1 and actions.dtype.kind == "i"
        return integers and self._valid.issuperset(actions.tolist())

    def together(self, batch: Batch, actions: ndarray) -> bool:
        if not self._accepts(actions) or (parameters := self._parameters.of(batch.ids)) is None:
            return False
        batch.words[ACTIVITY] = STEPPING + batch.ids[0]
        try:
            outcome = self.advance(batch, actions, parameters)
        except Exception:
            return False  # The real envs will raise it, each for itself.
        if outcome is None:
            return False
        states, batch.observations, batch.rewards, terminated = outcome
        self.store(batch, states)
        for row in terminated:
            batch.terminated.add(batch.ids[row])
        return True

    def advance(self, batch: Batch, actions: ndarray, parameters: tuple) -> Outcome | None:
        """Compute one step. Returns None, with nothing changed, if the envs' own code must."""
        raise NotImplementedError

    def states(self, batch: Batch) -> list[Any]:
        return [self.objects[env].state for env in batch.ids]

    def store(self, batch: Batch, states: Column) -> None:
        for env, state in zip(batch.ids, states, strict=True):
            self.objects[env].state = state


class InPlace(Classic):
    """A core whose states are vectors of float64. Each env's state becomes a row of one array.

    A step writes over that array, where the real envs make new ones. Nobody can tell: the envs get
    copies before each call, and new arrays in each step where other code may run.
    """

    size = 0

    def __init__(self, objects: Objects, inner: None, snapshot: Snapshot) -> None:
        super().__init__(objects, inner, snapshot)
        self._states = np.empty((max(objects) + 1, self.size))
        self._rows = {env: (instance, self._states[env]) for env, instance in objects.items()}

    def settle(self) -> None:
        for instance, row in self._rows.values():
            if getattr(instance, "state", None) is row:
                instance.state = np.array(row)

    def ready(self, instance: Any) -> bool:
        return is_vector(getattr(instance, "state", None), self.size, float64)

    def all_ready(self, instances: Iterable[Any]) -> bool:
        try:
            return {*map(_state_form, instances)} == {(ndarray, (self.size,), np.dtype(float64))}
        except AttributeError:
            return False

    def gather(self, batch: Batch) -> ndarray:
        if self.watcher.always:
            return np.array(self.states(batch))
        for instance, row in map(self._rows.__getitem__, batch.ids):
            if instance.state is not row:  # The real code has reset or stepped it.
                row[...] = instance.state
                instance.state = row
        index = batch.index()
        return self._states[index] if type(index) is slice else self._states.take(index, 0)

    def store(self, batch: Batch, states: Column) -> None:
        if self.watcher.always:
            super().store(batch, states)
        else:
            self._states[batch.index()] = states


def is_vector(state: Any, size: int, *dtypes: type) -> bool:
    return type(state) is ndarray and state.shape == (size,) and state.dtype in dtypes


def scalar_squares(values: ndarray) -> ndarray:
    """`x ** 2` for each float64. A scalar uses C's `pow`, which may differ from `x * x`."""
    return np.float_power(values, 2.0)


def lengths(vectors: ndarray) -> ndarray:
    """`np.linalg.norm` of each row, by the same dot product."""
    return np.sqrt(np.vecdot(vectors, vectors))


def by_env(*variables: ndarray, dtype: type = float64) -> ndarray:
    return np.array(variables).T.astype(dtype, order="C")


class Pendulum(InPlace):
    parameters = attrgetter("g", "m", "l", "dt", "max_torque", "max_speed")
    size = 2
    saving, cost = 18.0, 55.0

    def advance(self, batch: Batch, actions: ndarray, parameters: tuple) -> Outcome | None:
        gravity, mass, length, dt, max_torque, max_speed = parameters
        angle, spin = self.gather(batch).T
        torque = actions[:, 0].clip(-max_torque, max_torque)
        torques = list(torque)
        effort = np.array([each**2 for each in torques])
        from_top = (angle + np.pi) % (2 * np.pi) - np.pi
        costs = scalar_squares(from_top) + 0.1 * scalar_squares(spin) + 0.001 * effort
        pull = 3 * gravity / (2 * length) * np.sin(angle) + 3.0 / (mass * length**2) * torque
        spin = (spin + pull * dt).clip(-max_speed, max_speed)
        angle = angle + spin * dt
        observations = by_env(np.cos(angle), np.sin(angle), spin, dtype=float32)
        for env, applied in zip(batch.ids, torques, strict=True):
            self.objects[env].last_u = applied
        return Outcome(by_env(angle, spin), observations, -costs, ())


def _slopes(positions: ndarray) -> ndarray:
    """The hill's slope at each position, by `math.cos` as in the envs: NumPy's may differ."""
    return np.array([*map(math.cos, (3 * positions).tolist())])


class MountainCar(Classic):
    parameters = attrgetter(
        "force", "gravity", "max_speed", "min_position", "max_position", "goal_position",
        "goal_velocity",
    )  # fmt: skip
    choices = 3
    saving, cost = 14.0, 50.0

    def ready(self, instance: Any) -> bool:
        state = getattr(instance, "state", None)
        if type(state) is tuple:
            return [*map(type, state)] in ([float64, float64], [float64, int])
        return is_vector(state, 2, float64)

    def advance(self, batch: Batch, actions: ndarray, parameters: tuple) -> Outcome | None:
        force, gravity, max_speed, left, right, goal, goal_speed = parameters
        position, speed = np.array(self.states(batch), float64).T
        speed = speed + ((actions - 1) * force + _slopes(position) * -gravity)
        speed = speed.clip(-max_speed, max_speed)
        position = (position + speed).clip(left, right)
        states: list[tuple] = list(zip(position, speed, strict=True))
        for row in ((position == left) & (speed < 0)).nonzero()[0].tolist():
            states[row], speed[row] = (position[row], 0), 0
        arrived = ((position >= goal) & (speed >= goal_speed)).nonzero()[0].tolist()
        return Outcome(
            states, by_env(position, speed, dtype=float32), [-1.0] * len(states), arrived
        )


class MountainCarContinuous(Classic):
    """The env's arithmetic changes its precision with the types that it meets.

    This form covers the common case: float32 actions and float32 states, which all are from an
    episode's second step on.
    """

    parameters = attrgetter(
        "power", "min_action", "max_action", "max_speed", "min_position", "max_position",
        "goal_position", "goal_velocity",
    )  # fmt: skip
    saving, cost = 3.5, 120.0

    def advance(self, batch: Batch, actions: ndarray, parameters: tuple) -> Outcome | None:
        power, least, most, max_speed, left, right, goal, goal_speed = parameters
        before = stacked(self.states(batch))
        if before is None or before.shape[1:] != (2,) or float64 in self._parameters.types:
            return None
        if not before.dtype == actions.dtype == float32:
            return None
        (position, speed), force = before.T, actions[:, 0]
        weight = 0.0025 * _slopes(position)
        change = force * power - weight.astype(float32)
        # A force that was cut to its bound is a Python float, so that its sum is a double.
        for bound, beyond in ((least, force < least), (most, force > most)):
            change[beyond] = (bound * power - weight)[beyond]
        speed = speed + change
        position = position + speed
        if not ((left < position) & (position <= right) & (abs(speed) <= max_speed)).all():
            return None  # So does a position or a speed that is cut, which is rare.
        arrived = ((position >= goal) & (speed >= goal_speed)).nonzero()[0].tolist()
        costs = [math.pow(each, 2) * 0.1 for each in force.tolist()]
        rewards = [(100.0 if row in arrived else 0) - cost for row, cost in enumerate(costs)]
        states = by_env(position, speed, dtype=float32)
        return Outcome(states, states, rewards, arrived)  # The env too returns its state itself.
