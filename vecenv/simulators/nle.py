"""The NetHack Learning Environment."""

import sys
from collections.abc import Sequence
from typing import Any

from vecenv.simulators.base import Simulator


class NLE(Simulator):
    def registrar(self, env_id: str) -> tuple[str, str] | None:
        return ("nle", "nle") if env_id.startswith("NetHack") else None

    def files_of_envs(self, envs: Sequence[Any]) -> list[str]:
        """The temporary folder of each game."""
        if "nle" not in sys.modules:
            return []
        games = (getattr(getattr(env, "unwrapped", None), "nethack", None) for env in envs)
        folders = (getattr(getattr(game, "_tempdir", None), "name", None) for game in games)
        return [folder for folder in folders if isinstance(folder, str)]

    def seeding_advice(self, core: Any) -> str | None:
        if not hasattr(core, "nethack"):
            return None
        return (
            "NLE ignores reset(seed=). Wrap the env in vecenv.envs.nethack.SeedNetHack, and build "
            "it with fix_moon_phase=True."
        )
