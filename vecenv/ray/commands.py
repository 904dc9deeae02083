"""Turns a front's arguments into commands. All are checked and pickled before any is sent."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Space

from vecenv.pickling import dumps, unseal
from vecenv.ray.messages import AskStats, Relayed, Reset, Step
from vecenv.shm.actions import _checked
from vecenv.shm.results import _batch
from vecenv.shm.spaces import SpaceTree

ASK_STATS = dumps(AskStats())


def sealed(value: Any, what: str = "The actions") -> bytes:
    try:
        return dumps(value)
    except Exception as error:
        raise TypeError(f"{what} cannot be pickled: {error}. Nothing was sent.") from error


def relayer(what: str) -> Callable[[Any], Relayed]:
    """Pickles each object once."""
    known: dict[int, tuple[Relayed, Any]] = {}

    def relay(value: Any) -> Relayed:
        if id(value) not in known:
            known[id(value)] = Relayed(sealed(value, what)), value
        return known[id(value)][0]

    return relay


class Commands:
    def __init__(self, action_space: Space) -> None:
        self._tree = SpaceTree(action_space)

    def checked(self, actions: Any, count: int, check_shape: bool) -> list[Any]:
        """For each leaf, an array or a list with an item per env."""
        return [_checked(leaf, actions, count, check_shape) for leaf in self._tree.leaves]

    def step(
        self, ticket: int, envs: list[int] | None, leaves: list[Any], rows: Any, together: bool
    ) -> bytes:
        """A step with these rows of the actions."""
        picked = []
        for leaf, batch in zip(self._tree.leaves, leaves, strict=True):
            own = batch[rows] if type(batch) is np.ndarray else [batch[row] for row in rows]
            picked.append(own if leaf.dtype is not None else _batch(leaf.space, tuple(own)))
        step = Step(ticket, envs, self._tree.build(picked), together)
        if self._tree.is_leaf and type(own) is np.ndarray and own.dtype.kind in "biuf":
            return pickle.dumps(step, pickle.HIGHEST_PROTOCOL)  # In a fraction of the time.
        return sealed(step)

    def narrowed(self, pickled: bytes, envs: list[int]) -> bytes:
        """A reset or step, for only those of its envs that are still waiting for it."""
        command = unseal(pickled)
        if isinstance(command, Reset):
            arguments = {env: command.arguments[env] for env in envs if env in command.arguments}
            return sealed(command._replace(arguments=arguments))
        if command.envs is None:
            return pickled
        leaves = self.checked(command.actions, len(command.envs), False)
        return self.step(command.ticket, envs, leaves, [*map(command.envs.index, envs)], False)
