"""A slice that is one Gymnasium `VectorEnv`. It is held under the id of its first env."""

import math
from collections.abc import Callable, Iterable, Sequence
from time import perf_counter
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import iterate

from vecenv.errors import InvalidResult
from vecenv.pickling import Sealed, seal, unseal
from vecenv.shm.channel import ACTIVITY, RESET, STEP, activity
from vecenv.shm.checks import conformed, picked
from vecenv.shm.failures import capture
from vecenv.shm.messages import Call, Report, Reset
from vecenv.shm.records import EMPTY
from vecenv.shm.spaces import Leaf, SpaceTree, from_tensor
from vecenv.shm.writer import ResultWriter
from vecenv.slices.envs import Envs
from vecenv.slices.episodes import FLAGGED, Episodes
from vecenv.slices.foreign import as_vector_env, info_keys, info_row
from vecenv.slices.protocol import Context
from vecenv.slices.settings import COPY

_FINAL_KEYS = {f"{m}final_{name}" for name in ("obs", "observation", "info") for m in ("", "_")}


class HostedSlice:
    """A `Slice`. `HostedVectorEnv` sees to it that every command is for all its envs.

    The `VectorEnv` ends and starts episodes by itself, so only a restart makes anything due.
    """

    def __init__(self, context: Context) -> None:
        self._context, self._ids, self._first = context, context.ids, context.ids.start
        self._rows = slice(context.ids.start, context.ids.stop)
        self._envs = Envs(context, context.ids[:1], self._make)
        self._columns: dict[Any, Any] = {}

    def build(self) -> None:
        self._context.outbox.open().kind = "hosted"
        self._envs.build(self._describe)

    def _make(self, factory: Callable[..., VectorEnv]) -> VectorEnv:
        envs = as_vector_env(factory(num_envs=len(self._ids)), len(self._ids))
        self._action_tree = SpaceTree(envs.single_action_space)
        return envs

    def _describe(self) -> Report:
        envs = self._envs.instances[self._first]
        spaces = {self._first: (envs.single_observation_space, envs.single_action_space)}
        names = {self._first: f"{type(envs.unwrapped).__name__}, as a whole"}
        return Report(spaces, dict(envs.metadata), envs.render_mode, names)

    def attach(self, out: ResultWriter, mode: AutoresetMode) -> None:
        self._out = out
        # Single envs cannot be reset by hand, so after a restart even the disabled mode resets.
        restarting = AutoresetMode.NEXT_STEP if mode is AutoresetMode.DISABLED else mode
        self._episodes = Episodes(self._context, out, restarting)
        self._leaves = [
            leaf._replace(shape=(len(self._ids), *leaf.shape)) for leaf in out.tree.arrays
        ]
        self._scalars = [
            (Leaf((), None, (len(self._ids),), array.dtype), array[self._rows])  # type: ignore[arg-type]
            for array in (out.reward_array, out.terminated_array, out.truncated_array)
        ]

    def step(self, ids: Sequence[int], actions: Sequence[Any]) -> None:
        due = self._episodes.due
        if len(due) == len(ids) and due[self._first] != FLAGGED:
            self._settle()
            return
        self._context.words[ACTIVITY] = activity(STEP, self._first)
        try:
            envs = self._envs.runners[self._first]
            observations, *scalars, info = envs.step(self._batched(actions))
            self._store_scalars(scalars)
            self._store(observations, self._renumbered(info))
        except Exception as error:
            if self._envs.recover(self._first, STEP, error):
                for env in ids:
                    self._episodes.lose(env)
                self._settle()
            return
        # The others' reset could not wait for these, so their episodes start one step in.
        for env, why in due.items():
            if why != FLAGGED:
                self._out.rewards[env] = 0.0
        due.clear()

    def _settle(self) -> None:
        if starting := [env for env in self._ids if self._episodes.settle(env)]:
            self._start_episodes(starting, None, None)

    def step_timed(self, ids: Sequence[int], actions: Sequence[Any]) -> None:
        start = perf_counter()
        self.step(ids, actions)
        self._out.share_step_time(ids, perf_counter() - start)

    def reset(self, arguments: Reset) -> None:
        self._episodes.due.clear()
        self._store_scalars([np.zeros(len(self._ids), bool)] * 3)
        self._start_episodes(self._ids, *arguments[self._first])

    def repeat(self, ids: Iterable[int]) -> None:
        """There are no partial resets, so no env is left to repeat."""

    def call(self, message: Call) -> None:
        self._envs.call(message)

    def save(self, message: Call) -> None:
        """Refuse a checkpoint, which would fit only the same number of workers."""
        if message.setting == COPY:  # For a restart, the calls so far are kept in place of a copy.
            self._context.outbox.open().returns.update(dict.fromkeys(message.calls, seal(None)))
            return
        error = ValueError(
            "A hosted VectorEnv runs only as a whole, so it has no checkpoints. Use "
            'vectorization_mode="async" for those.'
        )
        self._context.outbox.open().failures += [
            capture(env, message.purpose, error, seal) for env in message.calls
        ]

    load = save

    def close(self, stuck: int | None = None) -> None:
        self._envs.close()

    def _start_episodes(self, ids: Sequence[int], seed: int | None, options: Sealed | None) -> None:
        """Reset the whole, and store the first observations of these envs."""
        episodes = self._episodes
        while True:
            try:
                start, given = perf_counter(), None if options is None else unseal(options)
                observations, info = self._envs.reset(self._first, seed=seed, options=given)
                self._out.share_reset_time(self._ids, perf_counter() - start)
                info = self._renumbered(info)
                if not episodes.unannounced:
                    self._store(observations, info)
                    return
                each = self._each(observations)
                for env in ids:
                    k = env - self._first
                    episodes.begin(env, each[k], info_row(info, k, len(each)))
                return
            except Exception as error:
                if not self._envs.recover(self._first, RESET, error):
                    return
                episodes.unannounced.update(ids)
                seed = None

    def _renumbered(self, info: Any) -> Any:
        """A simulator that reports its rows' `env_id` counts from 0, and not from this share."""
        if not isinstance(info, dict) or "env_id" not in info or "_env_id" in info:
            return info  # A masked key comes from single envs, which don't know their rows.
        ids = from_tensor(info["env_id"])
        if not np.array_equal(ids, range(len(self._ids))):
            return info
        info = {**info, "env_id": np.add(ids, self._first)}
        if isinstance(info.get("players"), dict):  # EnvPool repeats the ids there.
            info["players"] = self._renumbered(info["players"])
        return info

    def _each(self, observations: Any) -> list[Any]:
        return list(iterate(self._envs.instances[self._first].observation_space, observations))

    def _batched(self, actions: Any) -> Any:
        tree = self._action_tree
        if tree.is_leaf and type(actions) is np.ndarray:
            return actions
        parts = [(leaf, [leaf.pick(action) for action in actions]) for leaf in tree.leaves]
        return tree.build(tuple(p) if leaf.dtype is None else np.array(p) for leaf, p in parts)

    def _store_scalars(self, batches: list[Any]) -> None:
        names, size = ("rewards", "terminations", "truncations"), len(self._ids)
        if (shape := getattr(batches[0], "shape", ()))[:1] == (size,) and math.prod(shape) > size:
            batches[0] = [*map(self._out.reward, self._ids, batches[0])]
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
        out = self._out
        if self._episodes.same_step:
            info = self._store_final(info)
        self._store_info(info)
        if out.tree.opaque:
            for env, observation in zip(self._ids, self._each(observations), strict=True):
                out.observation(env, observation)
            return
        for leaf, array in zip(self._leaves, out.bank, strict=True):
            array[self._rows] = conformed(leaf, picked(leaf, observations))

    def _store_final(self, info: Any) -> Any:
        """Take the endings out of an info. A simulator that keeps no last observation gets None."""
        ended = np.flatnonzero(self._scalars[1][1] | self._scalars[2][1]).tolist()
        if isinstance(info, list):  # As in SB3, an env that ended has the info of that step.
            for k in ended:
                ending = dict(info[k])
                self._store_ending(k, ending.pop("terminal_observation", None), ending)
            return [{} if k in ended else own for k, own in enumerate(info)]
        finals = info.get("final_obs", info.get("final_observation")) if ended else None
        if finals is not None and getattr(finals, "dtype", None) != np.dtype(object):
            finals = self._each(finals)
        for k in ended:
            ending = info_row(info.get("final_info", {}), k, len(self._ids))
            self._store_ending(k, None if finals is None else finals[k], ending)
        return {key: value for key, value in info.items() if key not in _FINAL_KEYS}

    def _store_ending(self, k: int, observation: Any, info: dict) -> None:
        if observation is None:
            self._out.final_unobserved(self._ids[k], info)
        else:
            self._out.final(self._ids[k], observation, info)

    def _store_info(self, info: Any) -> None:
        infos, size = self._out.infos, len(self._ids)
        if not info:
            infos.id_array[self._rows] = EMPTY
            return
        columns = (
            {} if isinstance(info, list) else {k: from_tensor(info[k]) for k in info_keys(info)}
        )
        if columns and all(
            type(column) is np.ndarray
            and column.shape[:1] == (size,)
            and column.dtype.kind in "biuf"
            and np.all(from_tensor(info.get(f"_{key}", True)))
            for key, column in columns.items()
        ):
            form = tuple((key, column.dtype, column.shape) for key, column in columns.items())
            infos.write_columns(self._ids, self._rows, columns, self._columns, form)
        else:
            for k, env in enumerate(self._ids):
                infos.write(env, info_row(info, k, size))
