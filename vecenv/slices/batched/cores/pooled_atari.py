"""`vecenv.envs.AtariEnv`, whose screens are greyed, pooled and resized for all envs at once.

With workers, that makes seven of the eight games that were measured 6 to 19% faster.
"""

from typing import Any

import numpy as np
from numpy import ndarray

from vecenv.slices.batched.batch import Batch
from vecenv.slices.batched.cores.core import Core
from vecenv.slices.batched.cores.pooled_screens import FRAME, PooledScreens, tiles_are_exact
from vecenv.slices.batched.layer import Objects, Unbatchable
from vecenv.slices.batched.watch import Snapshot, Watch


class PooledAtari(Core):
    kind = "atari"
    saving, cost = 40.0, 40.0

    def __init__(self, objects: Objects, inner: None, snapshot: Snapshot) -> None:
        super().__init__(objects, inner, snapshot)
        _, frame_skip, *image = self.common
        if frame_skip == 1 or image != [1, FRAME, True] or not tiles_are_exact():
            raise Unbatchable("AtariEnv has no frame skip, or other images than the usual ones")
        self._early_frames, self._start = range(frame_skip - 1), min(objects)
        rows, _ = self.first.ale.getScreenDims()
        self._screens = PooledScreens(max(objects) + 1 - self._start, rows)

    def settings(self, instance: Any, watch: Watch) -> tuple:
        stack = watch.get(instance, "_stack")
        image = stack.screen.shape[2], stack.frames.shape[1:], watch.get(stack, "area")
        return watch.get(instance, "_game"), watch.get(instance, "_frame_skip"), *image

    def ready(self, instance: Any) -> bool:
        return instance._started

    def from_integers(self, actions: list[int]) -> ndarray | None:
        return np.array(actions)

    def together(self, batch: Batch, actions: ndarray) -> bool:
        if actions.ndim != 1 or actions.dtype.kind not in "iu":
            return False
        objects, screens, start = self.objects, self._screens, self._start
        chosen = zip(batch.ids, actions.tolist(), strict=True)
        keys = {env: objects[env]._keys.get(action) for env, action in chosen}
        if None in keys.values():
            return False
        shown: dict[int, Any] = {}  # The emulators whose games last until the pooled frames.

        def play_early_frames(env: int, _: Any) -> float:
            ale, key, score = objects[env].ale, keys[env], 0.0
            for frame in self._early_frames:
                if frame and ale.game_over():
                    return score
                score += ale.act(key)
            shown[env - start] = ale
            ale.getScreen(screens.earlier[env - start])
            return score

        def play_last_frame(env: int, score: float) -> float:
            ale = objects[env].ale
            if not ale.game_over():
                score += ale.act(keys[env])
            if env - start in shown:
                ale.getScreen(screens.later[env - start])
            return score

        def end_step(env: int, score: float) -> tuple:
            instance, place = objects[env], env - start
            instance._stack.append(screens.frames[place] if place in shown else None)
            return instance._end_step(score, instance.ale.game_over())

        scores = batch.for_each(play_early_frames, batch.ids)
        screens.compare(0, shown)
        scores = batch.for_each(play_last_frame, scores)
        screens.compare(1, shown)
        screens.resize(shown)
        self._fill(batch, batch.for_each(end_step, scores))
        return True

    def _fill(self, batch: Batch, results: list[tuple]) -> None:
        batch.observations = [result[0] for result in results]
        batch.rewards = [result[1] for result in results]
        for env, (_, _, terminated, truncated, _) in zip(batch.ids, results, strict=True):
            if terminated:
                batch.terminated.add(env)
            if truncated:
                batch.truncated.add(env)
        infos = [result[4] for result in results]
        batch.info_columns = {key: [info[key] for info in infos] for key in (infos or [()])[0]}
        batch.info_form = "AtariEnv"
