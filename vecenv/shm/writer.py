"""A worker's side of the result arrays."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from vecenv.errors import InvalidResult
from vecenv.pickling import Sealed, unseal
from vecenv.shm.buffers import HOME, LONGEST_REWARD, Buffers
from vecenv.shm.checks import conformed, picked, reward_array
from vecenv.shm.info_writer import InfoWriter

_ARRAYS = {ndarray}
_form = attrgetter("shape", "dtype")
_exhaust = deque[Any](maxlen=0).extend


class Overflow(NamedTuple):
    """The parts of some results that don't fit in shared memory, by env."""

    observations: dict[int, Sealed]
    infos: dict[int, Sealed]
    schemas: dict[int, Sealed]
    """The descriptions of new kinds of info, by their ids."""
    final_observations: dict[int, Sealed]
    final_infos: dict[int, Sealed]
    final_schemas: dict[int, Sealed]
    reward_shapes: dict[int, Any]
    """Where rewards are several numbers, by the first env of each slice."""

    @classmethod
    def empty(cls) -> "Overflow":
        return cls({}, {}, {}, {}, {}, {}, {})

    def take(self, envs: Iterable[int]) -> "Overflow":
        """Remove the parts of these envs, and all the schemas and shapes."""
        taken = self.empty()
        for name, own, out in zip(self._fields, self, taken, strict=True):
            keys = list(own) if name.endswith(("schemas", "shapes")) else own.keys() & envs
            out.update({key: own.pop(key) for key in keys})
        return taken


class ResultWriter:
    """Checks each result and stores it at once, since an env may reuse what it returned."""

    def __init__(self, buffers: Buffers, envs: range, seal: Callable[[Any], Sealed]) -> None:
        memory = buffers.dense.memory
        self.tree = buffers.tree
        self._buffers, self._envs, self._seal = buffers, envs, seal
        self._long_rewards = buffers.long_rewards.view(buffers.sparse.memory)
        self.reward_shape: tuple[int, ...] | None = None
        only = self.tree.arrays[0] if self.tree.is_leaf and self.tree.arrays else None
        self.leaf_shape = only.shape if only else None
        self.leaf_dtype = only.dtype if only else None
        """An array of this shape and dtype is a whole observation, and needs no more checks."""
        # The keys and forms by which a flat Dict of arrays is checked all at once.
        flat = not self.tree.opaque and all(len(leaf.path) == 1 for leaf in self.tree.leaves)
        self._keys = [leaf.path[0] for leaf in self.tree.leaves] if flat else []
        self._forms = [(leaf.shape, leaf.dtype) for leaf in self.tree.leaves]
        self.reward_array = buffers.rewards.view(memory)
        self.terminated_array = buffers.terminated.view(memory)
        self.truncated_array = buffers.truncated.view(memory)
        self._timing_array = buffers.timings.view(memory)
        # A memoryview stores one item in half the time that an array takes.
        self.rewards: Any = self.reward_array.data
        self.terminated = self.terminated_array.data
        self.truncated = self.truncated_array.data
        self._timings: Any = self._timing_array.reshape(-1).data
        self.infos = InfoWriter(buffers.infos, memory, buffers.sparse, envs, seal)
        self.final_infos = InfoWriter(buffers.final_infos, memory, buffers.sparse, envs, seal)
        self.banks = [buffers.views(bank) for bank in buffers.banks]
        self.bank = self.banks[HOME]
        """Where observations go in the current command."""
        self.ticket = 0
        """The current command's ticket."""
        self.ended_in = buffers.ended_in.view(memory)
        self.backup_ended = buffers.backup_ended.view(memory)
        self.opaque: dict[int, Sealed] = {}
        """The leaves without a fixed size of each env's last good observation."""
        self._backup = buffers.views(buffers.backup_bank)
        self._final = buffers.views(buffers.final_bank)
        self._final_overflows = buffers.final_overflows.view(memory)
        self.overflow = Overflow(
            {}, self.infos.overflow, self.infos.schemas,
            {}, self.final_infos.overflow, self.final_infos.schemas, {},
        )  # fmt: skip

    def outcome(self, env: int, reward: float, terminated: bool, truncated: bool) -> None:
        self.rewards[env] = reward
        self.terminated[env] = terminated
        self.truncated[env] = truncated

    def reward(self, env: int, reward: Any) -> float:
        """What to put in `rewards[env]`, for a reward of any type."""
        if type(reward) is int:
            return reward
        array = reward_array(reward)
        if array.size == 1:
            return array.item()
        if array.shape != self.reward_shape:
            self._use_long_rewards(array.shape)
        self._long_rewards[env, : array.size] = array.ravel()
        return math.nan

    def _use_long_rewards(self, shape: tuple[int, ...]) -> None:
        if self.reward_shape is not None:
            raise InvalidResult(f"reward has the shape {shape}; others had {self.reward_shape}.")
        if math.prod(shape) > LONGEST_REWARD:
            raise InvalidResult(
                f"reward has the shape {shape}; the most is {LONGEST_REWARD} numbers."
            )
        self._buffers.sparse.reserve_rows(self._buffers.long_rewards, self._envs)
        self.reward_shape = self.overflow.reward_shapes[self._envs.start] = shape

    def step_time(self, env: int, seconds: float) -> None:
        self._timings[4 * env] += seconds
        self._timings[4 * env + 1] += 1

    def reset_time(self, env: int, seconds: float) -> None:
        self._timings[4 * env + 2] += seconds
        self._timings[4 * env + 3] += 1

    def share_step_time(self, envs: Sequence[int], seconds: float) -> None:
        self._timing_array[envs, :2] += seconds / len(envs), 1

    def share_reset_time(self, envs: Sequence[int], seconds: float) -> None:
        self._timing_array[envs, 2:] += seconds / len(envs), 1

    def observation(self, env: int, observation: Any) -> None:
        """Check an observation against its space, and store it in the current bank."""
        if type(observation) is ndarray:
            if observation.shape == self.leaf_shape and observation.dtype == self.leaf_dtype:
                self.bank[0][env] = observation
                return
        elif self._keys and type(observation) is dict:
            values = [*map(observation.get, self._keys)]
            # Whole columns of checks and copies, with no Python per key: NetHack has 14 keys.
            if {*map(type, values)} == _ARRAYS and [*map(_form, values)] == self._forms:
                _exhaust(map(ndarray.__setitem__, self.bank, repeat(env), values))
                return
        self._store(self.bank, env, observation)
        if self.tree.opaque:
            leaves = [picked(leaf, observation) for leaf in self.tree.opaque]
            self.overflow.observations[env] = self.opaque[env] = self._sealed(leaves)

    def final(self, env: int, observation: Any, info: Any) -> None:
        """Keep an ending step. Its observation is returned uncast, as Gymnasium does."""
        exact = self._store(self._final, env, observation)
        overflow = not (exact and not self.tree.opaque and self.tree.is_nested_like(observation))
        self._final_overflows[env] = overflow
        if overflow:
            for leaf in self.tree.opaque:
                picked(leaf, observation)
            self.overflow.final_observations[env] = self._sealed(observation)
        self.final_infos.write(env, info)

    def final_unobserved(self, env: int, info: Any) -> None:
        """Keep an ending step whose observation is not to be had."""
        self._final_overflows[env], self.overflow.final_observations[env] = True, self._seal(None)
        self.final_infos.write(env, info)

    def last_good_observation(self, env: int) -> Any:
        arrays = [array[env].copy() for array in self._backup]
        return self.tree.join(arrays, unseal(self.opaque[env]) if self.tree.opaque else ())

    def repeat_backup(self, env: int) -> None:
        """Write the last good observation, or zeros for an env that has had none."""
        for k, array in enumerate(self.bank):
            array[env] = self._backup[k][env] if self._backup else 0

    def _store(self, bank: list[np.ndarray], env: int, observation: Any) -> bool:
        """Write the array leaves, and say whether all were arrays of just the space's form."""
        exact = True
        for leaf, array in zip(self.tree.arrays, bank, strict=True):
            value = picked(leaf, observation)
            if (
                type(value) is np.ndarray
                and value.shape == leaf.shape
                and value.dtype == leaf.dtype
            ):
                array[env] = value
            else:
                array[env] = conformed(leaf, value)
                exact = False
        return exact

    def _sealed(self, observation: Any) -> Sealed:
        try:
            return self._seal(observation)
        except Exception as error:
            raise InvalidResult(f"The observation cannot be pickled: {error}") from None
