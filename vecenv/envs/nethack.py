"""Reproducible NetHack."""

from typing import Any

import gymnasium as gym
import numpy as np


class SeedNetHack(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Make `reset(seed=)` seed an NLE game, and every episode after it.

    NLE accepts a seed and ignores it, and its own `seed()` lasts for one episode. This wrapper
    draws game seeds from `np_random` before each reset. Build the env with `fix_moon_phase=True`,
    or the game also depends on the date and hour. NetHackChallenge forbids seeding.
    """

    def __init__(self, env: gym.Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        gym.Wrapper.__init__(self, env)
        if not hasattr(env.unwrapped, "nethack"):
            raise TypeError(f"SeedNetHack wraps an NLE env, not {env.unwrapped}.")
        from nle.env.tasks import NetHackChallenge

        if isinstance(env.unwrapped, NetHackChallenge):
            raise ValueError("NetHackChallenge forbids seeding. Use NetHackScore, or no wrapper.")

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        game: Any = self.env.unwrapped
        if seed is not None:
            gym.Env.reset(game, seed=seed)
        core, display, levels = game.np_random.integers(np.iinfo(np.int64).max, size=3).tolist()
        game.seed(core, display, False, levels)
        # NLE carries this penalty counter from one episode into the next.
        if hasattr(game, "_frozen_steps"):
            game._frozen_steps = 0
        # The seed is not passed on: that would rewind the generator and repeat this game.
        # NLE fails on empty options.
        return self.env.reset(options=options or None)
