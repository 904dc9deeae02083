"""The parent's side of the result arrays."""

import math
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from vecenv.errors import InvalidResult
from vecenv.shm.buffers import HOME, Buffers
from vecenv.shm.lending import Loans
from vecenv.shm.mailbox import LARGE_BYTES
from vecenv.shm.records import OVERFLOW, InfoReader, Infos, UnpicklePart
from vecenv.shm.writer import Overflow


class Final(NamedTuple):
    """The ending steps of the envs that were reset within the same step."""

    rows: np.ndarray
    observations: list[Any]
    infos: Infos


class Results(NamedTuple):
    """A step's or reset's results, with a row for each env that was read."""

    observations: Any
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    infos: Infos
    final: Final | None


class ResultReader:
    """Copies results out, or lends the caller a whole bank of large observations."""

    def __init__(self, buffers: Buffers, unpickle_part: UnpicklePart) -> None:
        self.buffers, self._unpickle = buffers, unpickle_part
        self.loans = Loans(buffers)
        self._tree = buffers.tree
        memory = buffers.dense.memory
        self._rewards = buffers.rewards.view(memory)
        self._terminated = buffers.terminated.view(memory)
        self._truncated = buffers.truncated.view(memory)
        self.overflow = overflow = Overflow.empty()
        """Each env's latest pickled parts. A part is current only while its row points to it."""
        shared = memory, buffers.sparse.memory, unpickle_part
        self._infos = InfoReader(buffers.infos, *shared, overflow.infos, overflow.schemas)
        self._final_infos = InfoReader(
            buffers.final_infos, *shared, overflow.final_infos, overflow.final_schemas
        )
        self._home = buffers.views(buffers.banks[HOME])
        self._final = buffers.views(buffers.final_bank)
        self._final_overflows = buffers.final_overflows.view(memory)
        self._backup = buffers.views(buffers.backup_bank)
        self._backup_ended = buffers.backup_ended.view(memory)
        self._large: set[int] = set()
        """The envs that may have a large part in `overflow`."""
        self._simple = self._tree.is_leaf and not (self._tree.opaque or buffers.plan.keep_backup)

    def absorb(self, overflow: Overflow) -> None:
        """Keep the parts of results that came by mailbox, until their rows are read."""
        for own, new in zip(self.overflow, overflow, strict=True):
            own.update(new)
        for parts in (overflow.infos, overflow.final_infos, overflow.final_observations):
            for env, part in parts.items():
                if type(part) is not bytes or len(part) > LARGE_BYTES:
                    self._large.add(env)

    def _drop_outdated(self, envs: np.ndarray | None) -> None:
        """Let go of the large parts to which these envs' rows do not point."""
        overflow, ids = self.overflow, self.buffers.infos.ids.view(self.buffers.dense.memory)
        for env in list(self._large) if envs is None else self._large.intersection(envs.tolist()):
            ended, overflows = self._terminated[env] or self._truncated[env], ids[env] == OVERFLOW
            if not overflows:
                overflow.infos.pop(env, None)
            if not ended:
                overflow.final_infos.pop(env, None)
                overflow.final_observations.pop(env, None)
            if not (ended or overflows):
                self._large.discard(env)

    def read(self, envs: np.ndarray | None, bank: int, copy: bool) -> Results:
        """The results of these envs, or of all. Reading twice gives the same twice."""
        if self._large:
            self._drop_outdated(envs)
        if self._simple and envs is None and bank == HOME and not self.overflow.reward_shapes:
            # A shortcut for a whole batch of single arrays, in a third of the time.
            observations = self._home[0]
            terminated, truncated = self._terminated.copy(), self._truncated.copy()
            fields = (
                observations.copy() if copy else observations,
                self._rewards.copy(),
                terminated,
                truncated,
                self._infos.read(None),
                self._read_final(None, terminated | truncated) if self.buffers.same_step else None,
            )
            return tuple.__new__(Results, fields)
        if envs is not None:
            arrays = [array.take(envs, 0) for array in self._home]
            rewards = self._rewards[envs]
            terminated, truncated = self._terminated[envs], self._truncated[envs]
        else:
            if bank != HOME:
                arrays = self.loans.lend(bank)
            else:
                arrays = [array.copy() for array in self._home] if copy else self._home
            rewards = self._rewards.copy()
            terminated, truncated = self._terminated.copy(), self._truncated.copy()
        if self.overflow.reward_shapes:
            rewards = self._lengthened(rewards, envs)
        if self.buffers.plan.keep_backup:
            rows: Any = ... if envs is None else envs
            for backup, array in zip(self._backup, arrays, strict=True):
                backup[rows] = array
            self._backup_ended[rows] = terminated | truncated
        return Results(
            self._tree.join(arrays, self._read_opaque(envs) if self._tree.opaque else ()),
            rewards,
            terminated,
            truncated,
            self._infos.read(envs),
            self._read_final(envs, terminated | truncated) if self.buffers.same_step else None,
        )

    def _lengthened(self, rewards: np.ndarray, envs: np.ndarray | None) -> np.ndarray:
        """The batch of rewards, where each is several numbers. A reset's 0 becomes a row of 0s."""
        shape, *others = dict.fromkeys(self.overflow.reward_shapes.values())
        if others:
            raise InvalidResult(f"Some envs' rewards have the shape {shape}, and some {others[0]}.")
        stored = self.buffers.long_rewards.view(self.buffers.sparse.memory)
        lengthened = rewards[:, None].repeat(math.prod(shape), 1)
        (rows,) = np.isnan(rewards).nonzero()
        lengthened[rows] = stored[rows if envs is None else envs[rows], : math.prod(shape)]
        return lengthened.reshape(-1, *shape)

    def _read_opaque(self, envs: np.ndarray | None) -> list[Any]:
        """A batch for each leaf that takes the side channel. An env with no result has None."""
        leaves, sealed = self._tree.opaque, self.overflow.observations
        rows = [
            self._unpickle(env, "The observation", sealed[env]) if env in sealed else None
            for env in (range(len(self._rewards)) if envs is None else envs.tolist())
        ]
        columns = zip(*(row or [None] * len(leaves) for row in rows), strict=True)
        return [batch_of(leaf.space, column) for leaf, column in zip(leaves, columns, strict=True)]

    def _read_final(self, envs: np.ndarray | None, ended: np.ndarray) -> Final | None:
        (rows,) = ended.nonzero()
        if not len(rows):
            return None
        chosen = rows if envs is None else envs[rows]
        observations = [
            self._unpickle(env, "The final observation", self.overflow.final_observations[env])
            if self._final_overflows[env]
            else self._tree.join([array[env, ...].copy() for array in self._final], ())
            for env in chosen.tolist()
        ]
        return Final(rows, observations, self._final_infos.read(chosen))


def batch_of(space: spaces.Space, items: tuple[Any, ...]) -> Any:
    """Batch values of a space that has no fixed size, as Gymnasium does."""
    if concatenate.dispatch(type(space)) is concatenate.dispatch(spaces.Space):
        return items
    out: Any = create_empty_array(space, len(items))  # The space has a batched form of its own.
    return concatenate(space, items, out)
