"""Copies envs' rows between two machines' arrays, which are laid out alike."""

from typing import NamedTuple

import numpy as np

from vecenv.shm.buffers import HOME, Buffers
from vecenv.shm.records import EMPTY, OVERFLOW
from vecenv.shm.results import ResultReader
from vecenv.shm.segment import Region
from vecenv.shm.writer import Overflow


class RowCopy(NamedTuple):
    """Some envs' rows of the shared arrays, on their way to another machine."""

    places: list[tuple[Region, bool, np.ndarray]]
    """For each array: its region, whether that is in the sparse segment, and its envs."""
    arrays: list[np.ndarray]
    overflow: Overflow


def pack_results(reader: ResultReader, envs: np.ndarray) -> RowCopy:
    """Copy out these envs' results, which then count as read."""
    buffers = reader.buffers
    whole = [buffers.rewards, buffers.terminated, buffers.truncated, *buffers.banks[HOME]]
    places = [(region, False, envs) for region in whole]
    ended = envs[_ended(buffers, envs)] if buffers.same_step else envs[:0]
    if len(ended):
        places += [
            (region, False, ended) for region in (buffers.final_overflows, *buffers.final_bank)
        ]
    for table, rows in ((buffers.infos, envs), (buffers.final_infos, ended)):
        ids = table.ids.view(buffers.dense.memory)[rows]
        places += [(table.ids, False, rows)] if len(rows) else []
        for schema_id in set(ids.tolist()) - {EMPTY, OVERFLOW}:
            if region := table.region(schema_id):
                places.append((region, True, rows[ids == schema_id]))
    _back_up(buffers, envs)
    overflow = reader.overflow.take(envs.tolist())
    if overflow.reward_shapes:
        reader.overflow.reward_shapes.update(overflow.reward_shapes)
        (long,) = np.isnan(_view(buffers, buffers.rewards)[envs]).nonzero()
        places.append((buffers.long_rewards, True, envs[long]))
    reader.overflow.observations.update(overflow.observations)  # A restart needs them.
    return _pack(buffers, places, overflow)


def unpack_results(reader: ResultReader, copied: RowCopy, envs: np.ndarray) -> None:
    unpack(reader, copied)
    _back_up(reader.buffers, envs)


def pack_last_good(reader: ResultReader, envs: range) -> RowCopy:
    """What workers need in order to end the episodes of others that were lost."""
    buffers, rows, opaque = reader.buffers, np.array(envs), reader.overflow.observations
    regions = buffers.backup_ended, *buffers.backup_bank, *buffers.banks[HOME]
    places = [(region, False, rows) for region in regions]
    own = {env: opaque[env] for env in envs if env in opaque}
    return _pack(buffers, places, Overflow.empty()._replace(observations=own))


def unpack(reader: ResultReader, copied: RowCopy) -> None:
    for (region, sparse, envs), array in zip(copied.places, copied.arrays, strict=True):
        _view(reader.buffers, region, sparse)[envs] = array
    reader.absorb(copied.overflow)


def _pack(buffers: Buffers, places: list, overflow: Overflow) -> RowCopy:
    arrays = [_view(buffers, region, sparse).take(envs, 0) for region, sparse, envs in places]
    return RowCopy(places, arrays, overflow)


def _view(buffers: Buffers, region: Region, sparse: bool = False) -> np.ndarray:
    return region.view((buffers.sparse if sparse else buffers.dense).memory)


def _ended(buffers: Buffers, envs: np.ndarray) -> np.ndarray:
    return _view(buffers, buffers.terminated)[envs] | _view(buffers, buffers.truncated)[envs]


def _back_up(buffers: Buffers, envs: np.ndarray) -> None:
    if buffers.plan.keep_backup:
        _view(buffers, buffers.backup_ended)[envs] = _ended(buffers, envs)
        for backup, home in zip(buffers.backup_bank, buffers.banks[HOME], strict=True):
            _view(buffers, backup)[envs] = _view(buffers, home)[envs]
