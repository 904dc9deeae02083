"""Stores a batch's results: a column at a time where it needs no checks, else env by env."""

from collections.abc import Hashable

from numpy import ndarray

from vecenv.shm.checks import scalar
from vecenv.shm.records import EMPTY
from vecenv.shm.writer import ResultWriter
from vecenv.slices.batched.batch import Batch, Column, DictColumn, float_rewards


class BatchWriter:
    """Writes batches to shared memory. An env whose result cannot be stored gets an error."""

    def __init__(self, out: ResultWriter) -> None:
        self._out = out
        self._info_views: dict[Hashable, object] = {}
        self._leaf_forms = [(leaf.path, leaf.shape, leaf.dtype) for leaf in out.tree.leaves]

    def write(self, batch: Batch) -> None:
        out, ids, observations = self._out, batch.ids, batch.observations
        rows = batch.index()
        if (rewards := float_rewards(batch.rewards)) is not None:
            out.reward_array[rows] = rewards
        if batch.info_columns:
            out.infos.write_columns(
                ids, rows, batch.info_columns, self._info_views, batch.info_form
            )
        elif out.infos.used:
            out.infos.id_array[rows] = EMPTY

        if rewards is None:
            batch.for_each(self._write_reward, batch.rewards)
        if batch.raw_flags:
            batch.for_each(lambda env, _: _check_flags(*batch.flags(env)), batch.ids)
        if batch.infos:
            self._write_whole_infos(batch)
        # Last, so that only a good result replaces an observation.
        if len(batch.ids) == len(ids) and (leaves := self._leaves_of(observations)):
            for array, leaf in zip(out.bank, leaves):  # noqa: B905
                array[rows] = leaf
        else:
            batch.for_each(out.observation, batch.observations)

    def _leaves_of(self, observations: Column) -> list[ndarray] | None:
        """A column for each array of the bank, if all have just the space's form."""
        out = self._out
        if type(observations) is ndarray:
            fit = observations.shape[1:] == out.leaf_shape and observations.dtype == out.leaf_dtype
            return [observations] if fit else None
        if type(observations) is not DictColumn:
            return None
        arrays = observations.arrays
        forms = [((key,), array.shape[1:], array.dtype) for key, array in arrays.items()]
        return [*arrays.values()] if forms == self._leaf_forms else None

    def _write_reward(self, env: int, reward: object) -> None:
        self._out.rewards[env] = self._out.reward(env, reward)

    def _write_whole_infos(self, batch: Batch) -> None:
        writer = self._out.infos
        infos = [*map(batch.infos.get, batch.ids)]
        if {*map(type, infos)} == {dict} and writer.write_all(infos):  # type: ignore[arg-type]
            return
        for env, info in batch.infos.items():
            try:
                writer.write(env, info)
            except Exception as error:
                batch.errors[env] = error
        if batch.errors:
            batch.drop_failed()


def _check_flags(terminated: object, truncated: object) -> None:
    scalar("terminated", terminated)
    scalar("truncated", truncated)
