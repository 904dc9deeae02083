"""How `vecenv.evaluate` drives a pool of any of EnvPool's flavours."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from vecenv.evaluation.stacks import Stack, Step


class EnvPoolStack(Stack):
    """A pool of `vecenv.envpool` with its wrappers."""

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Freeze normalisers, and step all envs together, whatever the pool's `batch_size`."""
        pool, is_async = self.base, self.base.is_async
        try:
            pool.is_async = False
            with super().evaluating():
                yield
        finally:
            pool.is_async, pool._sent = is_async, []

    def reset(self, seed: int) -> Any:
        self.base._unstarted = {env: seed + env for env in range(self.num_envs)}
        result = self.top.reset()
        if hasattr(result, "step_type"):
            return result.observation
        with_info = self.base._settings.reset_returns_info
        return result[0] if with_info and isinstance(result, tuple) else result

    def step(self, actions: Any) -> Step:
        result = self.top.step(actions)
        if hasattr(result, "step_type"):
            observations, rewards, done = result.observation, result.reward, result.last()
            info = {key: getattr(observations, key) for key in self.base._settings.info_spec}
            cut = self.base._truncated
        elif len(result) == 4:
            observations, rewards, done, info = result
            cut = np.asarray(info["TimeLimit.truncated"])
        else:
            return self._read(*result)
        return self._read(observations, rewards, done & ~cut, cut, info)
