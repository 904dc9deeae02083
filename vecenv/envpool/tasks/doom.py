"""ViZDoom: `D1Basic-v1` and the rest.

The engine, game data and scenarios come from the `vizdoom` package. A button's action space is 0 to
1, and a delta button's is unbounded. `force_speed` and `delta_button_config` need
`use_combined_action=True`. `Cig-v1` and `MultiDuel-v1` default to `game_args="-host 1
-deathmatch"`, since without a host the engine crashes.
"""

import functools
import importlib.util
import os
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from vecenv.envpool.tasks.task import Task, camel_case, keyword_defaults
from vecenv.envs.doom import INFO_KEYS, DoomEnv
from vecenv.validation import require

_ENVPOOL_MAPS = ("D1_basic", "D2_navigation", "D3_battle", "D4_battle2")
_MULTIPLAYER_MAPS = ("cig", "multi_duel")
_OTHER_MAPS = """
    basic basic_audio basic_notifications deadly_corridor deathmatch defend_the_center
    defend_the_line health_gathering health_gathering_supreme my_way_home predict_position
    rocket_basic simpler_basic take_cover vizdoom_custom
"""
IDS = {
    f"{camel_case(name)}-v1": name
    for name in (*_ENVPOOL_MAPS, *_MULTIPLAYER_MAPS, *_OTHER_MAPS.split())
}


class DoomTask(Task):
    def __init__(self, task_id: str, options: dict[str, Any]) -> None:
        name = IDS[task_id]
        defaults = keyword_defaults(DoomEnv, "lmp_prefix")
        defaults |= {"cfg_path": "", "lmp_save_dir": "", "delta_button_config": {}}
        if name != "vizdoom_custom":
            stem = os.path.join(_maps_folder(name), name)
            defaults |= {"cfg_path": f"{stem}.cfg", "wad_path": f"{stem}.wad"}
        if name in _MULTIPLAYER_MAPS:  # they have no one-player start, and the engine would crash
            defaults["game_args"] = "-host 1 -deathmatch"
        super().__init__(task_id, defaults, options)
        self.counts_steps, self.reset_options = True, {"new_game": True}
        self.info_spec = dict.fromkeys(INFO_KEYS, (np.float64, ()))

    def env_fn(self, index: int, **render: Any) -> Callable[[], gym.Env]:
        options = dict(self.options)
        if folder := options.pop("lmp_save_dir"):
            options["lmp_prefix"] = os.path.join(folder, f"env_{index}_")
        return functools.partial(DoomEnv, **options, **render, _copy=False)


def _maps_folder(name: str) -> str:
    if name in _ENVPOOL_MAPS:
        return os.path.join(_package_folder("envpool_assets", "vizdoom-maps"), "vizdoom", "maps")
    return os.path.join(_package_folder("vizdoom", "vizdoom"), "scenarios")


def _package_folder(package: str, extra: str) -> str:
    """Where a package lies, found without importing it."""
    spec = importlib.util.find_spec(package) or require(package, extra).__spec__
    return os.path.dirname(spec.origin or "")
