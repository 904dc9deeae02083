"""Wrappers that scale by a running mean and variance. Each env keeps statistics of its own.

An update adds one sample, whose own variance is zero. Results equal Gymnasium's to the bit, so the
order of the operations and the dtype of each term matter.
"""

import math
from collections.abc import Sequence
from operator import is_
from typing import Any

import numpy as np
from numpy import float64, ndarray

from vecenv.slices.batched.batch import Batch, Column, stacked
from vecenv.slices.batched.layer import Layer, Objects
from vecenv.slices.batched.watch import Snapshot, Watch
from vecenv.slices.batched.wrappers.transforms import ObservationTransform

_REWARD_TYPES = {float, float64, np.float32, int}
_DOUBLE = np.dtype(float64)


class Gatherer:
    """Stacks the envs' arrays, which is free while they are still the rows that it handed out."""

    def __init__(self) -> None:
        self._whole: ndarray | None = None
        self._rows: list[ndarray] = []

    def gather(self, arrays: list[Any]) -> ndarray | None:
        same = len(arrays) == len(self._rows) and all(map(is_, arrays, self._rows))
        return self._whole if same else stacked(arrays)

    def split(self, whole: ndarray) -> list[ndarray]:
        self._whole, self._rows = whole, [*whole]
        return self._rows


class NormalizeObservation(ObservationTransform):
    saving, cost = 40.0, 40.0

    def __init__(self, objects: Objects, inner: Layer, snapshot: Snapshot) -> None:
        super().__init__(objects, inner, snapshot)
        self._statistics_class = type(self.first.obs_rms)
        self._means, self._variances = Gatherer(), Gatherer()

    def settings(self, instance: Any, watch: Watch) -> tuple:
        return watch.get(instance, "epsilon"), watch.get(instance, "_update_running_mean")

    def together(self, ids: Sequence[int], column: Column) -> Column | None:
        statistics = [self.objects[env].obs_rms for env in ids]
        if {*map(type, statistics)} != {self._statistics_class}:
            return None
        samples = stacked(column)
        mean = self._means.gather([each.mean for each in statistics])
        variance = self._variances.gather([each.var for each in statistics])
        if samples is None or mean is None or variance is None:
            return None
        if not (samples.ndim > 1 and samples.shape == mean.shape == variance.shape):
            return None
        if not self.first._update_running_mean:
            return self._scaled(samples, mean, variance)

        counts = [each.count for each in statistics]
        floats = samples if samples.dtype.kind == "f" else samples.astype(float64)
        if not (
            {*map(type, counts)} == {float}
            and len({*map(id, statistics)}) == len(ids)  # Shared ones are updated in turn.
            and mean.dtype == variance.dtype
            and floats.itemsize > 2
            and math.isfinite(np.vdot(floats, floats))  # Quicker than a test of each.
        ):
            return None
        delta = floats - mean
        totals = [count + 1 for count in counts]
        count, total = _weights(counts, delta), _weights(totals, delta)
        mean = mean + delta / total
        variance = (variance * _weights(counts, variance) + delta * delta * count / total) / total
        result = self._scaled(samples, mean, variance)
        states = zip(self._means.split(mean), self._variances.split(variance), totals)  # noqa: B905
        for each, state in zip(statistics, states):  # noqa: B905
            each.mean, each.var, each.count = state
        return result

    def _scaled(self, samples: ndarray, mean: ndarray, variance: ndarray) -> ndarray:
        return ((samples - mean) / np.sqrt(variance + self.first.epsilon)).astype(np.float32)


def _weights(counts: list[float], array: ndarray) -> Any:
    """What multiplies each row of an array as the Python floats would: in the array's dtype."""
    if counts.count(counts[0]) == len(counts):
        return counts[0]
    return np.array(counts, array.dtype).reshape(-1, *[1] * (array.ndim - 1))


class NormalizeReward(Layer):
    """Computes in Python's floats: for the few numbers of a slice, NumPy's calls cost more."""

    saving = 35.0

    def __init__(self, objects: Objects, inner: Layer, snapshot: Snapshot) -> None:
        super().__init__(objects, inner, snapshot)
        self._statistics_class = type(self.first.return_rms)

    def step(self, batch: Batch) -> None:
        self.inner.step(batch)

        def scale(env: int, reward: Any) -> Any:
            terminated = env in batch.terminated
            scaled = self._scaled(self.objects[env], reward, terminated)
            if scaled is None:
                return self.finish_for_real(env, (None, reward, terminated, False, None))[1]
            return scaled

        batch.rewards = batch.for_each(scale, batch.rewards)

    def _scaled(self, wrapper: Any, reward: Any, terminated: bool) -> float64 | None:
        """The scaled reward. None, with nothing changed, for other types or numbers not finite."""
        statistics, returns = wrapper.return_rms, wrapper.discounted_reward
        if not (
            type(reward) in _REWARD_TYPES
            and type(statistics) is self._statistics_class
            and type(statistics.mean) is type(statistics.var) is float64
            and type(statistics.count) is type(wrapper.gamma) is type(wrapper.epsilon) is float
            and type(returns) is ndarray
            and returns.shape == (1,)
            and returns.dtype is _DOUBLE
        ):
            return None
        reward = float(reward)
        sample = returns.item() * wrapper.gamma * (1 - terminated) + reward
        mean, variance, count = float(statistics.mean), float(statistics.var), statistics.count
        if wrapper._update_running_mean:
            delta, total = sample - mean, count + 1
            mean += delta / total
            variance = (variance * count + delta * delta * count / total) / total
            count = total
        if not (math.isfinite(sample) and 0 < variance + wrapper.epsilon < math.inf):
            return None
        wrapper.discounted_reward = np.array([sample])
        statistics.mean, statistics.var, statistics.count = float64(mean), float64(variance), count
        return float64(reward / math.sqrt(variance + wrapper.epsilon))
