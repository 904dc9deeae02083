"""Wrappers that change only the action, the observation or the reward.

A subclass of one of the three base classes adds `together`. For whatever that does not cover, they
call the real wrapper's method for each env.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict

from vecenv.slices.batched.batch import Batch, Column, DictColumn, float_rewards, stacked
from vecenv.slices.batched.layer import Layer
from vecenv.slices.batched.watch import Watch


class Transform(Layer):
    method = ""
    """The wrapper's method that takes one value and returns the new one."""
    cost = 15.0

    def together(self, ids: Sequence[int], column: Column) -> Column | None:
        """Transform a whole column. Returns None, with nothing changed, if that cannot be done."""
        return None

    def transform(self, batch: Batch, column: Column) -> Column:
        if batch.ids and self.unchanged():
            try:
                if (result := self.together(batch.ids, column)) is not None:
                    return result
            except Exception:
                pass  # The real method will raise it too, and only for the envs concerned.
        return self.one_by_one(batch, column)

    def one_by_one(self, batch: Batch, column: Column) -> Column:
        wrappers, method = self.objects, self.method
        return batch.for_each(lambda env, value: getattr(wrappers[env], method)(value), column)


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
    def settings(self, instance: Any, watch: Watch) -> tuple:
        space = watch.space(watch.enclosed(instance.func)[0], "action_space")
        return watch.numbers(watch.get(space, "low")), watch.numbers(watch.get(space, "high"))


class RescaleAction(ElementwiseAction):
    def settings(self, instance: Any, watch: Watch) -> tuple:
        return tuple(map(watch.numbers, watch.enclosed(instance.func)))


class FlattenObservation(ObservationTransform):
    saving, cost = 2.0, 2.0

    def settings(self, instance: Any, watch: Watch) -> tuple:
        space = watch.space(watch.enclosed(instance.func)[0], "observation_space")
        parts: Any = watch.get(space, "spaces") if type(space) is Dict else {None: space}
        if any(type(part) is not Box for part in parts.values()):
            return ()
        return tuple((key, watch.get(part, "dtype").char) for key, part in parts.items())

    def together(self, ids: Sequence[int], column: Column) -> Column | None:
        # A missing key raises, which leaves the column to the real method.
        arrays: Any = column.arrays if type(column) is DictColumn else {None: stacked(column)}
        parts = self.common
        flat = [arrays[key].astype(dtype).reshape(len(ids), -1) for key, dtype in parts]
        return flat[0] if len(flat) == 1 else np.concatenate(flat, 1)


class ClipReward(RewardTransform):
    saving, cost = 5.0, 5.0

    def settings(self, instance: Any, watch: Watch) -> tuple:
        return tuple(watch.enclosed(instance.func))

    def together(self, ids: Sequence[int], column: Column) -> Column | None:
        rewards = float_rewards(column)
        return None if rewards is None else self.first.func(rewards)


class SignReward(RewardTransform):
    saving, cost = 1.0, 3.0

    def together(self, ids: Sequence[int], column: Column) -> Column | None:
        rewards = float_rewards(column)
        return None if rewards is None else np.sign(rewards)
