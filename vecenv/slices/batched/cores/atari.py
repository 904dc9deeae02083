"""ale-py's env, which under a frame-skipping wrapper leaves out the screens that nobody reads."""

from typing import Any

import numpy as np
from numpy import ndarray

from vecenv.shm.channel import ACTIVITY
from vecenv.slices.batched.batch import STEPPING, Batch
from vecenv.slices.batched.cores.core import Core
from vecenv.slices.batched.layer import Objects, Unbatchable
from vecenv.slices.batched.watch import Snapshot, Watch

_GRABBERS = {"rgb": "getScreenRGB", "grayscale": "getScreenGrayscale", "ram": "getRAM"}


class Atari(Core):
    kind = "atari"
    saving = 100.0

    def __init__(self, objects: Objects, inner: None, snapshot: Snapshot) -> None:
        super().__init__(objects, inner, snapshot)
        first = self.first
        if first.continuous or first.sound_obs or type(first._frameskip) is not int:
            raise Unbatchable("AtariEnv has continuous actions, sound or a random frameskip")
        self._observing, self.saving = True, 0.0
        self._frames, self._grabber = range(first._frameskip), _GRABBERS[first._obs_type]

    def stop_observing(self) -> None:
        """From now on observations are None, and the wrapper above calls `grab` for a few."""
        self._observing, self.saving = False, Atari.saving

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
                if self._observing:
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
        """The observation that an env's latest step would have returned."""
        return getattr(self.objects[env].ale, self._grabber)()
