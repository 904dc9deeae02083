"""Cuts a batch of actions up for the nodes, and pickles each part."""

import pickle
from typing import Any

import numpy as np
from gymnasium import Space

from vecenv.engine.orders import sealer
from vecenv.pickling import Sealed, dumps, unseal
from vecenv.ray.messages import Order
from vecenv.shm.actions import checked_batch
from vecenv.shm.results import batch_of
from vecenv.shm.spaces import SpaceTree


class Actions:
    def __init__(self, action_space: Space) -> None:
        self._tree = SpaceTree(action_space)

    def checked(self, actions: Any, count: int, check_shape: bool) -> list[Any]:
        """For each leaf, an array or a list with an item per env."""
        return [checked_batch(leaf, actions, count, check_shape) for leaf in self._tree.leaves]

    def order(self, ticket: int, envs: list[int] | None, leaves: list[Any], rows: Any) -> Sealed:
        """A step with these rows of the actions."""
        picked = []
        for leaf, batch in zip(self._tree.leaves, leaves, strict=True):
            own = batch[rows] if type(batch) is np.ndarray else [batch[row] for row in rows]
            picked.append(own if leaf.dtype is not None else batch_of(leaf.space, tuple(own)))
        step = Order("step", ticket, envs, self._tree.build(picked))
        if self._tree.is_leaf and type(own) is np.ndarray and own.dtype.kind in "biuf":
            return pickle.dumps(step, pickle.HIGHEST_PROTOCOL)  # In a fraction of the time.
        return sealer("The actions")(step)

    def narrowed(self, sealed: Sealed, envs: list[int]) -> Sealed:
        """A reset or step, for only those of its envs that are still waiting for it."""
        order = unseal(sealed)
        if order.envs is None:
            return sealed
        if order.kind == "reset":
            return dumps(order._replace(envs=envs, content={e: order.content[e] for e in envs}))
        leaves = self.checked(order.content, len(order.envs), False)
        return self.order(order.ticket, envs, leaves, [*map(order.envs.index, envs)])
