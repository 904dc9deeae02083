"""Wrappers that repeat an action over several frames, and SB3's others for Atari."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from vecenv.slices.batched.batch import Batch, take
from vecenv.slices.batched.cores.atari import Atari
from vecenv.slices.batched.cores.core import Core
from vecenv.slices.batched.layer import Layer, Objects, Unbatchable
from vecenv.slices.batched.watch import Snapshot, Watch
from vecenv.slices.batched.wrappers.images import Resizers


class FrameSkip(Layer):
    """Steps the layers beneath once for each frame, with the envs whose episodes go on."""

    reads_observations = True  # It makes its own, which a wrapper above must not pass over.

    def __init__(self, objects: Objects, inner: Layer, snapshot: Snapshot) -> None:
        super().__init__(objects, inner, snapshot)
        self.require_alike()
        if type(self.frames()) is not int or self.frames() < 1:
            raise Unbatchable(f"{type(self.first).__name__} skips {self.frames()!r} frames")
        while not (isinstance(inner, Core) or inner.reads_observations):
            inner = inner.inner
        self.emulators = inner if isinstance(inner, Atari) else None
        """The Atari core, if no layer in between reads its screens, which it then leaves out."""
        if self.emulators:
            self.emulators.stop_observing()

    def frames(self) -> int:
        return self.common[0]

    def step(self, batch: Batch) -> None:
        if not self.unchanged():
            self.step_each(batch)
            return
        totals = dict.fromkeys(batch.ids, 0.0)
        for remaining, frame in self._play(batch):
            frame.for_each(lambda env, reward: self.add(totals, env, reward), frame.rewards)
            self.take_frame(frame, remaining)
        if batch.errors:
            batch.drop_failed()
        batch.rewards = [totals[env] for env in batch.ids]
        batch.observations = batch.for_each(self.observe, batch.rewards)

    def _play(self, batch: Batch) -> Iterator[tuple[int, Batch]]:
        """Each frame and how many follow it. An env's last frame gives its flags and info."""
        ids, actions = batch.ids, batch.actions
        for remaining in reversed(range(self.frames())):
            frame = batch.part(ids, actions, batch.errors)
            self.inner.step(frame)
            yield remaining, frame
            for env in frame.terminated | frame.truncated if remaining else frame.ids:
                batch.infos[env] = frame.info(frame.row(env))
                if env in frame.raw_flags:
                    batch.raw_flags[env] = frame.raw_flags[env]
            if frame.terminated or frame.truncated or batch.errors:
                batch.terminated |= frame.terminated
                batch.truncated |= frame.truncated
                over = {*batch.terminated, *batch.truncated, *batch.errors}
                rows = [row for row, env in enumerate(ids) if env not in over]
                if not rows:
                    return
                ids, actions = take(ids, rows), take(actions, rows)

    def add(self, totals: dict[int, float], env: int, reward: float) -> None:
        totals[env] += reward

    def take_frame(self, frame: Batch, remaining: int) -> None:
        """Do the wrapper's work after one frame, which `remaining` more would follow."""
        raise NotImplementedError

    def observe(self, env: int, _: object) -> np.ndarray:
        """An env's observation after its last frame."""
        raise NotImplementedError


class MaxAndSkip(FrameSkip):
    """SB3's `MaxAndSkipEnv` and Gymnasium's `MaxAndSkipObservation`."""

    def settings(self, instance: Any, watch: Watch) -> tuple:
        return (watch.get(instance, "_skip"),)

    def add(self, totals: dict[int, float], env: int, reward: float) -> None:
        totals[env] += float(reward)

    def take_frame(self, frame: Batch, remaining: int) -> None:
        if remaining > 1:
            return

        def keep(env: int, observation: Any) -> None:
            if observation is None and self.emulators:
                observation = self.emulators.grab(env)
            self.objects[env]._obs_buffer[1 - remaining] = observation

        frame.for_each(keep, frame.observations)

    def observe(self, env: int, _: object) -> np.ndarray:
        return np.maximum(*self.objects[env]._obs_buffer)


class AtariPreprocessing(FrameSkip):
    saving = 300.0

    def __init__(self, objects: Objects, inner: Layer, snapshot: Snapshot) -> None:
        super().__init__(objects, inner, snapshot)
        self._resizers = Resizers()

    def settings(self, instance: Any, watch: Watch) -> tuple:
        return (watch.get(instance, "frame_skip"),)

    def take_frame(self, frame: Batch, remaining: int) -> None:
        terminated, truncated = frame.terminated, frame.truncated
        # The wrapper's own `ale` is a property, which goes down through all the wrappers beneath.
        holders = self.emulators.objects if self.emulators else self.objects

        def after_frame(env: int, _: object) -> None:
            wrapper = self.objects[env]
            if wrapper.terminal_on_life_loss:
                before, wrapper.lives = wrapper.lives, holders[env].ale.lives()
                if wrapper.lives < before:
                    terminated.add(env)
            wrapper.game_over = env in terminated
            if remaining < 2 and not (wrapper.game_over or env in truncated):
                ale = holders[env].ale
                grab = ale.getScreenGrayscale if wrapper.grayscale_obs else ale.getScreenRGB
                grab(wrapper.obs_buffer[remaining])

        frame.for_each(after_frame, frame.rewards)

    def observe(self, env: int, _: object) -> np.ndarray:
        wrapper = self.objects[env]
        screen, earlier = wrapper.obs_buffer
        if wrapper.frame_skip > 1:
            np.maximum(screen, earlier, out=screen)
        width, height = wrapper.screen_size
        image = self._resizers.resize(env, screen, height, width)
        if wrapper.scale_obs:
            image = image.astype(np.float32) / 255.0
        return image[:, :, None] if wrapper.grayscale_obs and wrapper.grayscale_newaxis else image


class EpisodicLife(Layer):
    """SB3's `EpisodicLifeEnv`."""

    def step(self, batch: Batch) -> None:
        self.inner.step(batch)

        def count_lives(env: int, _: object) -> None:
            wrapper = self.objects[env]
            wrapper.was_real_done = env in batch.terminated or env in batch.truncated
            before, wrapper.lives = wrapper.lives, wrapper.env.unwrapped.ale.lives()
            if 0 < wrapper.lives < before:
                batch.terminated.add(env)

        batch.for_each(count_lives, batch.rewards)


class StickyAction(Layer):
    """SB3's `StickyActionEnv`."""

    def step(self, batch: Batch) -> None:
        batch.actions = batch.for_each(self._choose, batch.actions)
        self.inner.step(batch)

    def _choose(self, env: int, action: Any) -> Any:
        wrapper = self.objects[env]
        if wrapper.np_random.random() >= wrapper.action_repeat_probability:
            wrapper._sticky_action = action
        return wrapper._sticky_action
