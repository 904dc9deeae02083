"""The arrays that the parent and its workers share. Both sides lay them out from one `Plan`."""

from typing import NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from vecenv.shm.actions import ActionSlots
from vecenv.shm.board import COUNTS, Board
from vecenv.shm.records import InfoTable
from vecenv.shm.segment import Layout, Region, Segment
from vecenv.shm.spaces import SpaceTree
from vecenv.shm.widths import WORD

HOME = 0
"""The bank of observations that is never lent to the caller."""
LONGEST_REWARD = 256


class Plan(NamedTuple):
    num_envs: int
    num_workers: int
    observation_space: spaces.Space
    action_space: spaces.Space
    autoreset_mode: AutoresetMode
    keep_backup: bool
    """Whether to keep each env's last good observation, for restarts."""
    spare_banks: int = 0


class Buffers:
    """Row i of every array belongs to whoever owns env i."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.layout, self.sparse_layout = layout, sparse = Layout(), Layout()
        n = plan.num_envs
        self.tree = SpaceTree(plan.observation_space)
        self.actions = ActionSlots(plan.action_space, n, layout)
        self._tickets = layout.add((n,), WORD)
        self.timings = layout.add((n, 4), np.float64)
        """Seconds and count of the timed steps, then of the resets."""
        self.rewards = layout.add((n,), np.float64)
        self.long_rewards = sparse.add((n, LONGEST_REWARD), np.float64)
        """A reward of several numbers is here, and NaN in `rewards`."""
        self.terminated = layout.add((n,), bool)
        self.truncated = layout.add((n,), bool)
        self.ended_in = layout.add((n,), WORD)
        """With restarts, the ticket of the latest step whose end of an episode is stored whole."""
        self.infos = InfoTable(n, layout, sparse)
        self.banks = [self._bank() for _ in range(1 + plan.spare_banks)]
        self.bank_bytes = sum(n * region.row_bytes for region in self.banks[HOME])

        self.same_step = plan.autoreset_mode is AutoresetMode.SAME_STEP
        self.final_bank = self._bank() if self.same_step else []
        self.final_overflows = layout.add((n,), bool)
        """Whether an env's final observation was pickled, and is not in `final_bank`."""
        self.final_infos = InfoTable(n, layout, sparse)

        # Only the parent writes the backups, as it collects, so a dying worker cannot tear them.
        self.backup_bank = self._bank() if plan.keep_backup else []
        self.backup_ended = layout.add((n,), bool)
        # Last, so that all else lies alike on the nodes of a cluster.
        self._board = layout.add((1, COUNTS + plan.num_workers), WORD)

    def _bank(self) -> list[Region]:
        n = self.plan.num_envs
        return [self.layout.add((n, *leaf.shape), leaf.dtype) for leaf in self.tree.arrays]

    def attach(self, dense: Segment, sparse: Segment) -> None:
        self.dense, self.sparse = dense, sparse
        self.actions.attach(dense.memory)
        self.tickets = self._tickets.view(dense.memory)
        """The ticket of each env's latest step in pieces. It tells a worker which envs to step."""
        self.board = Board(self._board.view(dense.memory))

    def views(self, bank: list[Region]) -> list[np.ndarray]:
        return [region.view(self.dense.memory) for region in bank]

    def reserve(self, envs: range) -> None:
        for region in self.layout.regions:
            self.dense.reserve_rows(region, range(1) if region is self._board else envs)
