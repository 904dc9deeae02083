"""ViZDoom scenarios with EnvPool's preprocessing and shaped reward."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from vecenv.envs._checks import check_positive, check_render_mode
from vecenv.envs._doom_actions import combine, is_delta
from vecenv.envs._doom_reward import REWARDS, WEAPON_REWARDS, ShapedReward
from vecenv.simulators.screens import FrameStack
from vecenv.validation import require

INFO_KEYS = (
    *(f"AMMO{slot}" for slot in range(2, 8)),
    *("ARMOR", "DAMAGECOUNT", "DEATHCOUNT", "FRAGCOUNT", "HEALTH", "HITCOUNT", "KILLCOUNT"),
    *("SELECTED_WEAPON", "SELECTED_WEAPON_AMMO", "USER2"),
)


class DoomEnv(gym.Env, gym.utils.EzPickle):
    """The ViZDoom scenario that the file `cfg_path` describes, with EnvPool's options.

    Observations are (stack_num * channels, img_height, img_width) bytes, oldest frame first. The
    action is an amount for each button. The scenario's own reward is not used. Infos hold the game
    variables in `INFO_KEYS`. Once the game is over the engine shows nothing, so that step repeats
    the last observation and info, with no reward.

    The engine is a child process that starts at the first reset, and again at each seeded one.
    With `episodic_life`, a `reset()` that follows a death which didn't end the game carries on,
    unless it is given a seed or `options={"new_game": True}`.

    Args:
        wad_path, iwad_path, vzd_path: The scenario, game data and engine; "" keeps the default.
        use_combined_action: The action is one integer, which stands for a setting of all buttons.
        force_speed: Every combined action holds SPEED.
        delta_button_config: For combined actions, (count, lowest, highest) by delta button.
        reward_config: By variable, the reward for each unit gained and for each unit lost.
        selected_weapon_reward_config: By weapon slot, the reward for each step that it is held
            with ammunition, from the `weapon_duration`th step on.
        lmp_prefix: Record episode N to the file `{lmp_prefix}{N}.lmp`.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 9}  # noqa: RUF012

    def __init__(
        self,
        cfg_path: str,
        *,
        wad_path: str = "",
        iwad_path: str = "",
        vzd_path: str = "",
        map_id: str = "map01",
        game_args: str = "",
        img_height: int = 84,
        img_width: int = 84,
        stack_num: int = 4,
        frame_skip: int = 4,
        use_inter_area_resize: bool = True,
        episodic_life: bool = False,
        use_combined_action: bool = False,
        force_speed: bool = False,
        delta_button_config: Mapping[str, Sequence[float]] | None = None,
        reward_config: Mapping[str, Sequence[float]] = REWARDS,
        selected_weapon_reward_config: Mapping[int, float] = WEAPON_REWARDS,
        weapon_duration: int = 5,
        lmp_prefix: str = "",
        max_episode_steps: int = 525,
        render_mode: str | None = None,
        _copy: bool = True,  # False returns an array that the next call overwrites
    ) -> None:
        arguments = {k: v for k, v in locals().items() if k != "self"}
        gym.utils.EzPickle.__init__(self, **arguments)
        check_positive(
            img_height=img_height,
            img_width=img_width,
            stack_num=stack_num,
            frame_skip=frame_skip,
            max_episode_steps=max_episode_steps,
        )
        check_render_mode(render_mode)
        if (force_speed or delta_button_config) and not use_combined_action:
            raise ValueError("force_speed and delta_button_config need use_combined_action=True.")
        vizdoom = require("vizdoom", "vizdoom")
        if unknown := [name for name in reward_config if not hasattr(vizdoom.GameVariable, name)]:
            raise ValueError(f"reward_config names {unknown}, which are not game variables.")
        self.render_mode = render_mode
        self.metadata = {**self.metadata, "render_fps": 35 / frame_skip}
        self._frame_skip, self._limit, self._copy = frame_skip, max_episode_steps, _copy
        self._episodic_life, self._lmp_prefix = episodic_life, lmp_prefix

        self.game = game = _configure(vizdoom, cfg_path, wad_path, iwad_path, vzd_path)
        game.add_game_args(game_args)
        game.set_doom_map(map_id)
        game.set_episode_timeout((max_episode_steps + 1) * frame_skip)
        names = [variable.name for variable in game.get_available_game_variables()]
        self._reward = ShapedReward(
            names, reward_config, selected_weapon_reward_config, weapon_duration
        )

        buttons = game.get_available_buttons()
        self._settings: dict[int, list[float]] = {}
        self._idle = [0.0] * len(buttons)
        if use_combined_action:
            settings = combine(buttons, force_speed, delta_button_config or {})
            self._settings, self._idle = dict(enumerate(settings)), settings[0]
            self.action_space = gym.spaces.Discrete(len(settings))
        else:
            delta = np.array([is_delta(button) for button in buttons], bool)
            low, high = np.where(delta, -np.inf, 0.0), np.where(delta, np.inf, 1.0)
            self.action_space = gym.spaces.Box(low, high, dtype=np.float64)

        shape = (game.get_screen_height(), game.get_screen_width(), game.get_screen_channels())
        screen = np.zeros(shape, np.uint8)
        self._stack = FrameStack(
            screen, (img_height, img_width), stack_num, area=use_inter_area_resize, extra="vizdoom"
        )
        self.observation_space = gym.spaces.Box(0, 255, self._stack.frames.shape, np.uint8)
        self._elapsed = self._episodes = 0
        self._only_died = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        options = options or {}
        if unknown := set(options) - {"new_game"}:
            raise ValueError(f"DoomEnv's only reset option is 'new_game', not {sorted(unknown)}.")
        super().reset(seed=seed)
        game = self.game
        if seed is not None or not game.is_running():
            self._start_engine(int(self.np_random.integers(2**32)) if seed is None else seed)
            if self._lmp_prefix:
                self._new_episode()
        elif self._only_died and not options.get("new_game"):
            game.make_action(self._idle, self._frame_skip)
            self._elapsed += 1
            if game.is_episode_finished():
                self._new_episode()
        else:
            self._new_episode()
        self._only_died = False

        state = game.get_state()
        self._reward.start(state.game_variables)
        self._draw(state)
        self._stack.fill()
        return self._observe()

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        game, amounts = self.game, self._amounts(action)
        if not game.is_running():
            raise gym.error.ResetNeeded("Call reset() before step().")
        game.make_action(amounts, self._frame_skip)
        self._elapsed += 1
        over, truncated = game.is_episode_finished(), self._elapsed >= self._limit
        died = bool(self._episodic_life and game.is_player_dead())
        self._only_died = died and not (over or truncated)

        reward = 0.0
        if (state := game.get_state()) is not None:
            reward = self._reward.step(state.game_variables)
            self._draw(state)
            self._stack.push()
        observation, info = self._observe()
        return observation, reward, (over or died) and not truncated, truncated, info

    def render(self) -> Any:
        """The latest screen, at full size."""
        screen = self._stack.screen
        return np.broadcast_to(screen, (*screen.shape[:2], 3)).copy() if self.render_mode else None

    def close(self) -> None:
        self.game.close()

    def _amounts(self, action: Any) -> list[float]:
        if not self._settings:
            if np.shape(action) == self.action_space.shape:
                return np.asarray(action, np.float64).tolist()
        else:
            with contextlib.suppress(KeyError, AttributeError, TypeError):
                return self._settings[action.__index__()]
        raise ValueError(f"Expected an action in {self.action_space}, not {action!r}.")

    def _start_engine(self, seed: int) -> None:
        self.game.close()
        # Engines that start together would race to create this.
        with contextlib.suppress(OSError):
            os.makedirs("_vizdoom", exist_ok=True)
        self.game.set_seed(seed % 2**32)
        self.game.init()
        self._elapsed = 0

    def _new_episode(self) -> None:
        if folder := os.path.dirname(self._lmp_prefix):
            os.makedirs(folder, exist_ok=True)
        self.game.new_episode(self._lmp_prefix and f"{self._lmp_prefix}{self._episodes}.lmp")
        self._episodes += 1
        self._elapsed = 0

    def _draw(self, state: Any) -> None:
        screen = self._stack.screen
        screen[:] = state.screen_buffer.reshape(screen.shape)

    def _observe(self) -> tuple[np.ndarray, dict[str, Any]]:
        frames, values = self._stack.frames, self._reward.values
        info = {key: values[key] for key in INFO_KEYS}
        info["elapsed_step"] = self._elapsed
        return frames.copy() if self._copy else frames, info


def _configure(vizdoom: Any, cfg_path: str, wad_path: str, iwad_path: str, vzd_path: str) -> Any:
    game = vizdoom.DoomGame()
    if not cfg_path:
        raise ValueError("cfg_path must name a ViZDoom scenario's .cfg file.")
    for name, path, use in (
        ("cfg_path", cfg_path, game.load_config),
        ("wad_path", wad_path, game.set_doom_scenario_path),
        ("iwad_path", iwad_path, game.set_doom_game_path),
        ("vzd_path", vzd_path, game.set_vizdoom_path),
    ):
        if path and not os.path.isfile(path):
            raise FileNotFoundError(f"{name} is {path!r}, which is not a file.")
        if path:
            use(os.fspath(path))
    game.set_window_visible(False)
    game.set_mode(vizdoom.Mode.PLAYER)
    game.set_doom_config_path(os.devnull)  # settings must not carry over from run to run
    if game.get_screen_channels() > 1:
        game.set_screen_format(vizdoom.ScreenFormat.RGB24)
    for key in INFO_KEYS:
        game.add_available_game_variable(getattr(vizdoom.GameVariable, key))
    return game
