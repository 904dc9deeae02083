"""A slice that is one Gymnasium `VectorEnv`. It is held under the id of its first env."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Iterable, Sequence
from time import perf_counter
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import iterate

from vecenv.errors import InvalidResult
from vecenv.pickling import Sealed, unseal
from vecenv.shm.channel import ACTIVITY, BUILD, RESET, STEP, activity
from vecenv.shm.checks import conformed, picked
from vecenv.shm.messages import Report
from vecenv.shm.records import EMPTY
from vecenv.shm.spaces import Leaf, SpaceTree, from_tensor
from vecenv.shm.writer import ResultWriter
from vecenv.slices.envs import Host


class HostedSlice(Host):
    """The front sees to it that every command is for the whole slice."""

    kind = "hosted"

    def build(self) -> None:
        self._whole, self.ids = self.ids, self.ids[:1]
        self._first, self._rows = self.ids.start, slice(self._whole.start, self._whole.stop)
        self._words[ACTIVITY] = activity(BUILD, self._first)
        self._given, self._inherited = self._inherited, [self._make]
        super().build()

    def _make(self) -> VectorEnv:
        factories = self._job.recipe.factories
        factory = self._given[0] if self._given else pickle.loads(factories[self._first])
        size = len(self._whole)
        envs = factory(num_envs=size)
        if not hasattr(envs, "single_observation_space") or getattr(envs, "num_envs", 0) != size:
            raise TypeError(
                f"The factory must return a VectorEnv of {size} envs; it gave {envs!r}."
            )
        return envs

    def _report(self) -> Report:
        envs = self.envs[self._first]
        spaces = {self._first: (envs.single_observation_space, envs.single_action_space)}
        names = {self._first: f"{type(envs.unwrapped).__name__}, as a whole"}
        return Report(spaces, dict(envs.metadata), envs.render_mode, names, self.kind)

    def attach(self, out: ResultWriter, mode: AutoresetMode) -> None:
        self.out, self._mode = out, mode
        self._lost = bool(self._job.restarts)
        self._reset_due = False
        self._columns: dict[Any, Any] = {}
        self._leaves = [
            leaf._replace(shape=(len(self._whole), *leaf.shape)) for leaf in out.tree.arrays
        ]
        self._scalars = [
            (Leaf((), None, (len(self._whole),), array.dtype), array[self._rows])  # type: ignore[arg-type]
            for array in (out.reward_array, out.terminated_array, out.truncated_array)
        ]

    def step(self, ids: Sequence[int], actions: Sequence[Any]) -> None:
        self._words[ACTIVITY] = activity(STEP, self._first)
        if self._lost:
            self._truncate()
        elif self._reset_due:
            self._begin(None, None)
        else:
            try:
                envs = self.runners[self._first]
                observations, *scalars, info = envs.step(self._batched(actions))
                self._store_scalars(scalars)
                self._store(observations, info)
            except Exception as error:
                if self._recover(self._first, STEP, error):
                    self._truncate()

    def step_timed(self, ids: Sequence[int], actions: Sequence[Any]) -> None:
        start = perf_counter()
        self.step(ids, actions)
        self.out.share_step_time(ids, perf_counter() - start)

    def reset(self, arguments: dict[int, tuple[int | None, Sealed | None]]) -> None:
        seed, options = arguments[self._first]
        if seed is not None:
            self._job.seeds[self._first] = seed
        self._begin(seed, options)

    def repeat(self, ids: Iterable[int]) -> None:
        """There are no partial resets, so no env is left to repeat."""

    def _begin(self, seed: int | None, options: Sealed | None) -> None:
        self._store_scalars([np.zeros(len(self._whole), bool)] * 3)
        while True:
            self._words[ACTIVITY] = activity(RESET, self._first)
            self.changed.append(self._first)
            start = perf_counter()
            fresh = self._fresh_seeds.pop(self._first, None)
            try:
                observations, info = self.runners[self._first].reset(
                    seed=fresh if seed is None else seed, options=options and unseal(options)
                )
                self._store(observations, {**info, "restarted": True} if self._lost else info)
            except Exception as error:
                if not self._recover(self._first, RESET, error):
                    return
                self._lost, seed = True, None
            else:
                self.out.share_reset_time(self._whole, perf_counter() - start)
                self._lost = self._reset_due = False
                return

    def _truncate(self) -> None:
        """End every episode, since the envs that ran them are gone."""
        out, self._lost = self.out, True
        for env in self._whole:
            observation, info = out.last_good_observation(env), {"restarted": True}
            if self._mode is AutoresetMode.SAME_STEP:
                out.final(env, observation, info)
            else:
                out.observation(env, observation)
                out.infos.write(env, info)
        if self._mode is AutoresetMode.SAME_STEP:
            self._begin(None, None)
        else:
            self._lost, self._reset_due = False, True
        for env in self._whole:
            out.outcome(env, 0.0, False, True)

    @functools.cached_property
    def _action_tree(self) -> SpaceTree:
        return SpaceTree(self.envs[self._first].single_action_space)

    def _batched(self, actions: Any) -> Any:
        tree = self._action_tree
        if tree.is_leaf and type(actions) is np.ndarray:
            return actions
        parts = [(leaf, [leaf.pick(action) for action in actions]) for leaf in tree.leaves]
        return tree.build(tuple(p) if leaf.dtype is None else np.array(p) for leaf, p in parts)

    def _store_scalars(self, batches: list[Any]) -> None:
        names = ("rewards", "terminations", "truncations")
        for name, (leaf, target), batch in zip(names, self._scalars, batches, strict=True):
            if type(batch) is not np.ndarray or batch.shape != leaf.shape or batch.dtype == object:
                try:
                    batch = conformed(leaf, batch)
                except InvalidResult:
                    raise InvalidResult(
                        f"{name} must be {len(target)} numbers; found {batch!r:.80}."
                    ) from None
            target[...] = batch

    def _store(self, observations: Any, info: dict) -> None:
        out = self.out
        if self._mode is AutoresetMode.SAME_STEP:
            info = self._store_final(info)
        self._store_info(info)
        if out.tree.opaque:
            each = iterate(self.envs[self._first].observation_space, observations)
            for env, observation in zip(self._whole, each, strict=True):
                out.observation(env, observation)
            return
        for leaf, array in zip(self._leaves, out.bank, strict=True):
            array[self._rows] = conformed(leaf, picked(leaf, observations))

    def _store_final(self, info: dict) -> dict:
        ended = np.flatnonzero(self._scalars[1][1] | self._scalars[2][1]).tolist()
        if ended and "final_obs" not in info:
            raise InvalidResult('An env ended under same-step autoreset with no info["final_obs"].')
        for k in ended:
            final_info = _row(info.get("final_info", {}), k, len(self._whole))
            self.out.final(self._whole[k], info["final_obs"][k], final_info)
        final_keys = ("final_obs", "_final_obs", "final_info", "_final_info")
        return {key: value for key, value in info.items() if key not in final_keys}

    def _store_info(self, info: dict) -> None:
        infos, size = self.out.infos, len(self._whole)
        if not info:
            infos.id_array[self._rows] = EMPTY
            return
        columns = {key: from_tensor(info[key]) for key in _keys(info)}
        if all(
            type(column) is np.ndarray
            and column.shape[:1] == (size,)
            and column.dtype.kind in "biuf"
            and np.all(from_tensor(info.get(f"_{key}", True)))
            for key, column in columns.items()
        ):
            form = tuple((key, column.dtype, column.shape) for key, column in columns.items())
            infos.write_columns(self._whole, self._rows, columns, self._columns, form)
        else:
            for k, env in enumerate(self._whole):
                infos.write(env, _row(info, k, size))


def _keys(info: dict) -> list[Any]:
    """The keys of a batched info that are not masks."""
    masks = {f"_{key}" for key in info}
    return [key for key in info if key not in masks]


def _row(info: dict, k: int, size: int) -> dict:
    """One env's part of a batched info. A value that is no batch goes to every env."""
    row = {}
    for key in _keys(info):
        if f"_{key}" not in info or info[f"_{key}"][k]:
            value = from_tensor(info[key])
            if isinstance(value, dict):
                value = _row(value, k, size)
            elif isinstance(value, np.ndarray) and value.shape[:1] == (size,):
                value = value[k] if value.ndim > 1 or value.dtype == object else _scalar(value, k)
            row[key] = value
    return row


def _scalar(column: np.ndarray, k: int) -> Any:
    return column.item(k) if column.dtype == bool else column[k]
