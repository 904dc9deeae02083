"""Wrappers that change only the action, the observation or the reward.

The three base classes call the wrapper's own method for each env, which serves for a user's
wrapper. A subclass adds `together`, and falls back on that for whatever it does not cover.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict
from numpy import ndarray

from vecenv.slices.batched.batch import Batch, Column, DictColumn, float_rewards, stacked
from vecenv.slices.batched.layer import Layer, array_setting


class Transform(Layer):
    method = ""
    """The wrapper's method that takes one value and returns the new one."""
    cost = 15.0

    def together(self, ids: Sequence[int], column: Column) -> Column | None:
        """The new column, or None. It changes no object unless it succeeds."""
        return None

    def transform(self, batch: Batch, column: Column) -> Column:
        if batch.ids and self.unchanged(batch.ids):
            try:
                if (result := self.together(batch.ids, column)) is not None:
                    return result
            except Exception:
                pass  # The real method will raise it too, and only for the envs concerned.
        return self.one_by_one(batch, column)

    def one_by_one(self, batch: Batch, column: Column) -> Column:
        wrappers, method, copies = self.objects, self.method, []

        def call(env: int, value: Any) -> Any:
            result = getattr(wrappers[env], method)(value)
            copies.append(result.copy() if type(result) is ndarray else result)
            return result

        results = batch.for_each(call, column)
        # A function may return one buffer for all the envs, which each call then overwrites.
        several = len(results) > 1 and type(results[0]) is type(results[-1]) is ndarray
        return copies if several and np.may_share_memory(results[0], results[-1]) else results


class ActionTransform(Transform):
    method = "action"

    def step(self, batch: Batch) -> None:
        batch.actions = self.transform(batch, batch.actions)
        self.inner.step(batch)


class ObservationTransform(Transform):
    method = "observation"
    reads_observations = True

    def step(self, batch: Batch) -> None:
        self.inner.step(batch)
        batch.observations = self.transform(batch, batch.observations)


class RewardTransform(Transform):
    method = "reward"

    def step(self, batch: Batch) -> None:
        self.inner.step(batch)
        batch.rewards = self.transform(batch, batch.rewards)


class ElementwiseAction(ActionTransform):
    """The wrapper's function broadcasts, so the first env's can take the whole batch."""

    saving, cost = 4.0, 5.0

    def together(self, ids: Sequence[int], column: Column) -> Column | None:
        actions = stacked(column)
        if (
            actions is None
            or actions.ndim < 2
            or actions.shape[1:] != self.first.action_space.shape
        ):
            return None
        return self.first.func(actions)


class ClipAction(ElementwiseAction):
    def settings(self, instance: Any) -> tuple:
        space = enclosed(instance.func)[0].action_space
        return array_setting(space.low), array_setting(space.high)


class RescaleAction(ElementwiseAction):
    def settings(self, instance: Any) -> tuple:
        return tuple(map(array_setting, enclosed(instance.func)))


class FlattenObservation(ObservationTransform):
    saving, cost = 2.0, 2.0

    def settings(self, instance: Any) -> tuple:
        space = enclosed(instance.func)[0].observation_space
        parts: Any = space.spaces if type(space) is Dict else {None: space}
        if any(type(part) is not Box for part in parts.values()):
            return ()
        return tuple((key, part.dtype.char) for key, part in parts.items())

    def together(self, ids: Sequence[int], column: Column) -> Column | None:
        # A missing key raises, which leaves the column to the real method.
        arrays: Any = column.arrays if type(column) is DictColumn else {None: stacked(column)}
        parts = self.settings(self.first)
        flat = [arrays[key].astype(dtype).reshape(len(ids), -1) for key, dtype in parts]
        return flat[0] if len(flat) == 1 else np.concatenate(flat, 1)


class ClipReward(RewardTransform):
    saving, cost = 5.0, 5.0

    def settings(self, instance: Any) -> tuple:
        return tuple(enclosed(instance.func))

    def together(self, ids: Sequence[int], column: Column) -> Column | None:
        rewards = float_rewards(column)
        return None if rewards is None else self.first.func(rewards)


class SignReward(RewardTransform):
    saving, cost = 1.0, 3.0

    def together(self, ids: Sequence[int], column: Column) -> Column | None:
        rewards = float_rewards(column)
        return None if rewards is None else np.sign(rewards)


def enclosed(function: Any) -> list[Any]:
    """The variables of a closure. Gymnasium's wrappers keep their arguments only there."""
    return [cell.cell_contents for cell in function.__closure__ or ()]
