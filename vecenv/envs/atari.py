"""Atari games with the usual preprocessing, written straight on the emulator."""

import difflib
from typing import Any

import gymnasium as gym
import numpy as np

from vecenv.envs._checks import check_positive, check_render_mode
from vecenv.simulators.screens import FrameStack
from vecenv.validation import require

_NOOP, _FIRE = 0, 1
_ROWS = 210  # EnvPool drops the rows that a few games have below these
_TWO_PLAYER_GAMES = ("combat", "joust", "maze_craze", "warlords")  # loading one exits the process


class AtariEnv(gym.Env, gym.utils.EzPickle):
    """An Atari game, with EnvPool's options, preprocessing and defaults.

    Observations are (stack_num, img_height, img_width) bytes, oldest frame first; colour has three
    planes a frame. Infos hold `lives`, `reward` (never clipped), `terminated` (the game is really
    over), `ram` and `elapsed_step` (steps since the game began).

    With `episodic_life`, a `reset()` that follows a lost life carries on with the same game, unless
    it is given a seed or `options={"new_game": True}`.

    Args:
        game: The ROM's name in ale-py, such as "space_invaders".
        frame_skip: Frames a step. Their rewards are summed and the last two are max-pooled.
        noop_max: A reset plays from 1 to this many frames, without a key pressed.
        use_fire_reset: The last of those frames presses FIRE, if the game has that action.
        episodic_life: A lost life terminates the episode.
        reward_clip: Rewards are reduced to their sign.
        use_inter_area_resize: Resize by area; otherwise bilinearly.
        mode, difficulty: The game's variant; -1 is its default.
        max_episode_steps: Steps after which a game is truncated. That step never also terminates.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 15}  # noqa: RUF012

    def __init__(
        self,
        game: str,
        *,
        stack_num: int = 4,
        frame_skip: int = 4,
        noop_max: int = 30,
        use_fire_reset: bool = True,
        episodic_life: bool = False,
        reward_clip: bool = False,
        img_height: int = 84,
        img_width: int = 84,
        gray_scale: bool = True,
        use_inter_area_resize: bool = True,
        repeat_action_probability: float = 0.0,
        full_action_space: bool = False,
        mode: int = -1,
        difficulty: int = -1,
        max_episode_steps: int = 27_000,
        render_mode: str | None = None,
        _copy: bool = True,  # False returns arrays that the next call overwrites
    ) -> None:
        arguments = {k: v for k, v in locals().items() if k != "self"}
        gym.utils.EzPickle.__init__(self, **arguments)
        check_positive(
            stack_num=stack_num,
            frame_skip=frame_skip,
            noop_max=noop_max,
            img_height=img_height,
            img_width=img_width,
            max_episode_steps=max_episode_steps,
        )
        check_render_mode(render_mode)
        if not 0 <= repeat_action_probability <= 1:
            raise ValueError(
                f"repeat_action_probability must be from 0 to 1, not {repeat_action_probability}."
            )
        self.render_mode = render_mode
        self.metadata = {**self.metadata, "render_fps": 60 / frame_skip}
        self._game, self._mode, self._difficulty = game, mode, difficulty
        self._frame_skip, self._noop_max, self._limit = frame_skip, noop_max, max_episode_steps
        self._episodic_life, self._reward_clip = episodic_life, reward_clip
        self._sticky, self._copy = repeat_action_probability > 0, _copy

        ale_py = require("ale_py", "atari")
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        self.ale = ale_py.ALEInterface()
        self.ale.setFloat("repeat_action_probability", repeat_action_probability)
        self._load()

        keys = self.ale.getLegalActionSet() if full_action_space else self.ale.getMinimalActionSet()
        self._action_names = [key.name for key in keys]
        self._keys = {action: key.value for action, key in enumerate(keys)}
        self._fire_reset = bool(use_fire_reset) and _FIRE in self._keys.values()

        self._grab = self.ale.getScreenGrayscale if gray_scale else self.ale.getScreenRGB
        self._pooled, self._last_screen = self._grab(), self._grab()
        self._stack = FrameStack(
            np.atleast_3d(self._pooled[:_ROWS]),
            (img_height, img_width),
            stack_num,
            area=use_inter_area_resize,
            extra="atari",
        )
        self._ram = self.ale.getRAM()
        self._elapsed = self._lives = 0
        self._only_lost_a_life = self._started = False

        self.action_space = gym.spaces.Discrete(len(keys))
        self.observation_space = gym.spaces.Box(0, 255, self._stack.frames.shape, np.uint8)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        options = options or {}
        if unknown := set(options) - {"new_game"}:
            raise ValueError(f"AtariEnv's only reset option is 'new_game', not {sorted(unknown)}.")
        super().reset(seed=seed)
        ale = self.ale
        # Loading takes as long as hundreds of steps. Only loading seeds sticky actions, and only
        # loading clears what earlier games left in the console; an unused console needs neither.
        if seed is not None and (self._started or self._sticky):
            ale.setInt("random_seed", seed % 2**31)
            self._load()
        new_game = seed is not None or options.get("new_game") or not self._only_lost_a_life
        if new_game:
            ale.reset_game()
            self._elapsed = 0
        for _ in range(self.np_random.integers(self._noop_max) + 1 - self._fire_reset):
            ale.act(_NOOP)
            if ale.game_over():
                ale.reset_game()
                new_game = True
        if self._fire_reset:
            ale.act(_FIRE)

        self._grab(self._pooled)
        if new_game:
            self._stack.fill()
        else:
            self._stack.push()
        self._lives, self._only_lost_a_life, self._started = ale.lives(), False, True
        return self._observe(0.0, ale.game_over())

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        try:
            key = self._keys[action.__index__()]
        except (KeyError, AttributeError, TypeError):
            raise ValueError(
                f"{self._game} takes an integer action from 0 to {len(self._keys) - 1}, "
                f"not {action!r}."
            ) from None
        if not self._started:
            raise gym.error.ResetNeeded("Call reset() before step().")

        ale, pooled, score, over = self.ale, self._pooled, 0.0, False
        for remaining in range(self._frame_skip, 0, -1):
            score += ale.act(key)
            if remaining == 2 or self._frame_skip == 1:
                self._grab(pooled)
            elif remaining == 1:
                self._grab(self._last_screen)
                np.maximum(pooled, self._last_screen, out=pooled)
            if over := ale.game_over():
                break
        if remaining > 2:  # The game ended before the last two frames.
            self._stack.append(None)
        else:
            self._stack.push()
        return self._end_step(score, over)

    def _end_step(
        self, score: float, over: bool
    ) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self._elapsed += 1
        truncated = self._elapsed >= self._limit
        lives = self.ale.lives()
        lost_a_life = bool(self._episodic_life and 0 < lives < self._lives)
        self._lives, self._only_lost_a_life = lives, lost_a_life and not (over or truncated)
        reward = float((score > 0) - (score < 0)) if self._reward_clip else score
        observation, info = self._observe(score, over)
        return observation, reward, (over or lost_a_life) and not truncated, truncated, info

    def render(self) -> Any:
        """The emulator's own screen, in colour and at full size."""
        return self.ale.getScreenRGB() if self.render_mode else None

    def get_action_meanings(self) -> list[str]:
        """The name of each action, such as "NOOP" or "FIRE"."""
        return list(self._action_names)

    def _observe(self, score: float, over: bool) -> tuple[np.ndarray, dict[str, Any]]:
        frames, ram = self._stack.frames, self._ram
        self.ale.getRAM(ram)
        if self._copy:
            frames, ram = frames.copy(), ram.copy()
        return frames, {
            "lives": self._lives,
            "reward": score,
            "terminated": over,
            "ram": ram,
            "elapsed_step": self._elapsed,
        }

    def _load(self) -> None:
        roms = require("ale_py.roms", "atari")
        games = [game for game in roms.get_all_rom_ids() if game not in _TWO_PLAYER_GAMES]
        if self._game not in games:
            close = difflib.get_close_matches(str(self._game).lower(), games, n=1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise ValueError(f"ale-py has no one-player game {self._game!r}.{hint}")
        ale = self.ale
        ale.loadROM(roms.get_rom_path(self._game))
        for name, value, allowed, select in (
            ("mode", self._mode, ale.getAvailableModes(), ale.setMode),
            ("difficulty", self._difficulty, ale.getAvailableDifficulties(), ale.setDifficulty),
        ):
            if value == -1:
                continue
            if value not in allowed:
                raise ValueError(f"{self._game} has no {name} {value!r}; choose from {allowed}.")
            select(value)
