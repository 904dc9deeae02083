"""ale-py's env, which under a frame-skipping wrapper leaves out the screens that nobody reads."""

from typing import Any

import numpy as np
from numpy import ndarray

from vecenv.shm.channel import ACTIVITY
from vecenv.slices.batched.batch import STEPPING, Batch
from vecenv.slices.batched.cores.core import Core
from vecenv.slices.batched.layer import Unbatchable
from vecenv.slices.batched.watch import Snapshot, Watch

_GRABBERS = {"rgb": "getScreenRGB", "grayscale": "getScreenGrayscale", "ram": "getRAM"}
_MANY_PIXELS = 1500


class Screen:
    """One emulator's screen in colour.

    Its colour numbers are read in a thirtieth of the time that the colours take, and few change
    from one frame to the next. So only those are looked up, in a palette learnt from the emulator.
    """

    def __init__(self, ale: Any) -> None:
        self.ale = ale
        self._numbers, self._previous = ale.getScreen(), ale.getScreen()
        self._image = ale.getScreenRGB()
        self._pixels = self._image.reshape(-1).view("V3")
        self._palette, self._learnt = np.zeros(256, "V3"), np.zeros(256, bool)

    def grab(self) -> ndarray:
        """The next call changes the result."""
        self._numbers, self._previous = self._previous, self._numbers
        self.ale.getScreen(self._numbers)
        (changed,) = (self._numbers != self._previous).ravel().nonzero()
        if len(changed) > _MANY_PIXELS:
            self.ale.getScreenRGB(self._image)
            return self._image
        numbers = self._numbers.take(changed)
        if np.count_nonzero(self._learnt.take(numbers)) == len(numbers):
            self._pixels.put(changed, self._palette.take(numbers))
        else:
            self.ale.getScreenRGB(self._image)
            self._palette[numbers], self._learnt[numbers] = self._pixels[changed], True
        return self._image


class Atari(Core):
    kind = "atari"

    def __init__(self, objects: dict[int, Any], inner: Any, snapshot: Snapshot) -> None:
        super().__init__(objects, inner, snapshot)
        first = self.first
        if first.continuous or first.sound_obs or type(first._frameskip) is not int:
            raise Unbatchable("AtariEnv has continuous actions, sound or a random frameskip")
        self.observing = True
        """If False, observations are None, and the wrapper above calls `grab` for a few."""
        self._frames, self._grabber = range(first._frameskip), _GRABBERS[first._obs_type]
        self._screens: dict[int, Screen] = {}

    @property
    def saving(self) -> float:  # type: ignore[override]
        return 0.0 if self.observing else 100.0

    def settings(self, instance: Any, watch: Watch) -> tuple:
        names = "_frameskip", "_obs_type", "continuous", "sound_obs"
        return tuple(watch.get(instance, name) for name in names)

    def from_integers(self, actions: list[int]) -> ndarray | None:
        return np.array(actions)

    def together(self, batch: Batch, actions: ndarray) -> bool:
        if actions.ndim != 1 or actions.dtype.kind not in "iu":
            return False
        words, infos, observations, rewards = batch.words, batch.infos, [], []
        for env, action in zip(batch.ids, actions.tolist()):  # noqa: B905
            words[ACTIVITY] = STEPPING + env
            instance, reward, observation = self.objects[env], 0.0, None
            try:
                ale, key = instance.ale, instance._action_set[action]
                for _ in self._frames:
                    reward += ale.act(key, 1.0)
                if ale.game_over(with_truncation=False):
                    batch.terminated.add(env)
                if ale.game_truncated():
                    batch.truncated.add(env)
                if self.observing:
                    observation = getattr(ale, self._grabber)()
                infos[env] = {
                    "lives": ale.lives(),
                    "episode_frame_number": ale.getEpisodeFrameNumber(),
                    "frame_number": ale.getFrameNumber(),
                }
            except Exception as error:
                batch.errors[env] = error
            observations.append(observation)
            rewards.append(reward)
        batch.observations, batch.rewards = observations, rewards
        if batch.errors:
            batch.drop_failed()
        return True

    def grab(self, env: int) -> ndarray:
        """An env's observation, which the next call may change."""
        ale = self.objects[env].ale
        if self._grabber != "getScreenRGB":
            return getattr(ale, self._grabber)()
        if env not in self._screens or self._screens[env].ale is not ale:
            self._screens[env] = Screen(ale)
        return self._screens[env].grab()
