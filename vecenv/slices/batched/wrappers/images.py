"""Wrappers that resize, grey and stack observations.

Images are too large to gain from one call for the whole slice. The gain is in doing less for each.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from vecenv.simulators.screens import Resizer
from vecenv.slices.batched.batch import Batch, Column
from vecenv.slices.batched.layer import Layer, Objects
from vecenv.slices.batched.watch import Snapshot, Watch
from vecenv.slices.batched.wrappers.transforms import ObservationTransform
from vecenv.validation import require

_LUMINANCE = (0.2125, 0.7154, 0.0721)


class Resizers:
    """A `Resizer` for each env, since each remembers the last image that it saw."""

    def __init__(self) -> None:
        self._resizers: dict[tuple, Resizer] = {}

    def resize(self, env: int, image: ndarray, height: int, width: int) -> ndarray:
        key = env, image.shape, height, width
        if key not in self._resizers:
            self._resizers[key] = Resizer(image.shape, (height, width), area=True, extra="atari")
        return self._resizers[key].resize(image).copy()


def are_images(column: Column, *channels: tuple[int, ...]) -> bool:
    """Whether all are contiguous bytes, whose shapes end in one of `channels`."""
    return all(
        type(image) is ndarray
        and image.dtype == np.uint8
        and image.ndim >= 2
        and image.shape[2:] in channels
        and image.flags.c_contiguous
        for image in column
    )


class ResizeObservation(ObservationTransform):
    saving = 200.0

    def __init__(self, objects: Objects, inner: Layer, snapshot: Snapshot) -> None:
        super().__init__(objects, inner, snapshot)
        self._resizers = Resizers()

    def settings(self, instance: Any, watch: Watch) -> tuple:
        return watch.get(instance, "cv2_shape"), watch.space(instance, "observation_space").shape

    def together(self, ids: Sequence[int], column: Column) -> Column | None:
        (width, height), shape = self.common
        # Gymnasium's versions differ on images of one channel.
        if shape not in ((height, width), (height, width, 3)) or not are_images(column, shape[2:]):
            return None
        resize = self._resizers.resize
        return [resize(env, image, height, width) for env, image in zip(ids, column, strict=True)]


class WarpFrame(ObservationTransform):
    saving = 150.0

    def __init__(self, objects: Objects, inner: Layer, snapshot: Snapshot) -> None:
        super().__init__(objects, inner, snapshot)
        self._resizers, self._cv2 = Resizers(), require("cv2", "atari")

    def settings(self, instance: Any, watch: Watch) -> tuple:
        return watch.get(instance, "height"), watch.get(instance, "width")

    def together(self, ids: Sequence[int], column: Column) -> Column | None:
        if not are_images(column, (3,)):
            return None
        cv2, resize, size = self._cv2, self._resizers.resize, self.common
        return [
            resize(env, cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), *size)[:, :, None]
            for env, image in zip(ids, column, strict=True)
        ]


class GrayscaleObservation(ObservationTransform):
    saving = 120.0

    def together(self, ids: Sequence[int], column: Column) -> Column | None:
        return [*map(grey, column)] if are_images(column, (3,)) else None


class GrayscaleWithChannel(GrayscaleObservation):
    def together(self, ids: Sequence[int], column: Column) -> Column | None:
        images = super().together(ids, column)
        return None if images is None else [image[:, :, None] for image in images]


def grey(image: ndarray) -> ndarray:
    """Gymnasium's grey. Adding whole planes is far quicker than its sum along the last axis."""
    red, green, blue = _LUMINANCE
    total = image[..., 0] * red
    total += image[..., 1] * green
    total += image[..., 2] * blue
    return total.astype(np.uint8)


class FrameStackObservation(Layer):
    reads_observations = True
    saving = 15.0

    def step(self, batch: Batch) -> None:
        self.inner.step(batch)
        batch.observations = batch.for_each(self._push, batch.observations)

    def _push(self, env: int, frame: Any) -> Any:
        wrapper = self.objects[env]
        frames, stack = wrapper.obs_queue, wrapper.stacked_obs
        if not (
            type(frame) is type(stack) is ndarray
            and frame.ndim
            and stack.shape == (len(frames), *frame.shape)
        ):
            return self.finish_for_real(env, (frame, None, False, False, None))[0]
        frames.append(frame)
        np.concatenate(frames, out=stack.reshape(-1, *frame.shape[1:]))
        return stack.copy()
