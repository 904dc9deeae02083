"""Refuses more envs than the machine can hold, from what the first few take."""

import math

import numpy as np
import psutil
from gymnasium import Space

from vecenv.errors import VecEnvError
from vecenv.shm.segment import free_bytes, no_room
from vecenv.shm.spaces import SpaceTree
from vecenv.system.limits import spare_address_space, spare_memory

_FEWEST_MEASURED = 16  # The first envs import modules and fill caches.
_MARGIN = 1.5  # An estimate must exceed what is free by this factor.


def require_room_for_observations(env: object, count: int, in_worker: bool) -> None:
    """Raise unless the observations of `count` envs like this one fit in memory."""
    space = getattr(env, "observation_space", None)
    if isinstance(space, Space):
        leaves = SpaceTree(space).arrays
        sizes = [math.prod(leaf.shape or ()) * np.dtype(leaf.dtype).itemsize for leaf in leaves]
        needed = count * sum(sizes)
        if in_worker and needed > free_bytes():
            raise no_room(needed)
        if not in_worker and needed > 1 << 30 and needed > (spare := spare_memory()):
            raise _too_many(f"{count:,} envs' observations", needed, spare)


class MemoryForecast:
    """Forecasts the memory of a machine's `count` envs, in a worker that builds `share` of them."""

    def __init__(self, share: int, count: int) -> None:
        self._share, self._count = share, count
        self._built = self._used = 0
        self._rate = 0.0

    def check(self, built: int) -> None:
        """Raise if the other envs will not fit. Call this each time that `built` has doubled."""
        if built < _FEWEST_MEASURED:
            return
        memory = psutil.Process().memory_info()
        used = memory.rss - getattr(memory, "shared", 0)
        rate = (used - self._used) / (built - self._built) if self._built else 0.0
        own = min(rate, self._rate) * (self._share - built)  # One jump is no trend.
        self._built, self._used, self._rate = built, used, rate
        everyones = own * self._count / self._share
        for needed, spare in ((own, spare_address_space()), (everyones, spare_memory())):
            if needed > _MARGIN * spare:
                raise _too_many(f"The rest of the {self._count:,} envs", needed, spare)


def _too_many(what: str, needed: float, spare: float) -> VecEnvError:
    return VecEnvError(
        f"{what} would need about {needed / 1e9:,.1f} GB of memory, and {spare / 1e9:,.1f} GB can "
        "be had. Lower num_envs, or the number of env_fns."
    )
