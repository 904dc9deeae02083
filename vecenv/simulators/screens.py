"""Resizing and stacking screens."""

import math

import numpy as np

from vecenv.validation import require


class Resizer:
    """Resizes one screen after another, with `cv2.resize`'s pixels.

    Area resizing is slow, and most rows of a game's screen stay the same from step to step. From
    210 rows to 84, each band of 5 rows gives 2 rows and affects no others, so only the bands that
    changed are resized, side by side in one call.
    """

    def __init__(
        self, shape: tuple[int, ...], size: tuple[int, int], *, area: bool, extra: str
    ) -> None:
        cv2 = require("cv2", extra)
        self._resize = cv2.resize
        self._method = cv2.INTER_AREA if area else cv2.INTER_LINEAR
        self._row_shape, self._width = shape[1:], size[1]
        self._small = np.zeros((*size, *shape[2:]), np.uint8)
        self._bands = _count_bands(shape, size) if area else 1
        if self._bands > 1:
            self._small_bands = self._small.reshape(self._bands, -1)
            words = math.prod(shape) // self._bands // 8
            self._last = np.zeros((self._bands, words), np.uint64)  # black, as `_small` is
            self._differs = np.zeros(self._last.shape, bool)
            # Each band's flags as one byte string: comparing those beats `any(axis=1)`.
            self._band_differs = self._differs.view(f"S{words}").reshape(-1)

    def resize(self, screen: np.ndarray) -> np.ndarray:
        """Resize a contiguous uint8 screen. Do not change the result: the next call reuses it."""
        height = len(self._small)
        if self._bands == 1:
            self._resize(screen, (self._width, height), self._small, 0, 0, self._method)
            return self._small
        words = screen.reshape(self._bands, -1).view(np.uint64)
        np.not_equal(words, self._last, self._differs)
        (changed,) = self._band_differs.nonzero()
        if count := len(changed):
            self._last[changed] = bands = words.take(changed, 0)
            image = bands.view(np.uint8).reshape(-1, *self._row_shape)
            size = self._width, count * height // self._bands
            small = self._resize(image, size, None, 0, 0, self._method)
            self._small_bands[changed] = small.reshape(count, -1)
        return self._small


class FrameStack:
    """The last `depth` screens, resized, as one (depth * channels, height, width) array.

    The owner draws into `screen`, contiguous bytes of shape (rows, columns, channels), then calls
    `push` or `fill`. `frames` is updated in place, oldest first.
    """

    def __init__(
        self,
        screen: np.ndarray,
        size: tuple[int, int],
        depth: int,
        *,
        area: bool,
        extra: str,
    ) -> None:
        self._resizer = Resizer(screen.shape, size, area=area, extra=extra)
        height, width = size
        channels = screen.shape[2]
        self.screen, self.area = screen, area
        self.frames = np.zeros((depth * channels, height, width), np.uint8)

        # NumPy moves overlapping one-dimensional arrays without a temporary.
        flat, frame_size = self.frames.reshape(-1), channels * height * width
        self._older, self._newer = flat[:-frame_size], flat[frame_size:]
        self._newest = self.frames[-channels:]

    def push(self) -> None:
        """Drop the oldest frame and append `screen`."""
        self.append(self._resizer.resize(self.screen).transpose(2, 0, 1))

    def append(self, frame: np.ndarray | None) -> None:
        """Drop the oldest frame and append one that is resized already. None repeats the newest."""
        self._older[:] = self._newer
        if frame is not None:
            self._newest[:] = frame

    def fill(self) -> None:
        """Replace every frame with `screen`."""
        self.push()
        self.frames.reshape(-1, *self._newest.shape)[:-1] = self._newest


def _count_bands(screen_shape: tuple[int, ...], size: tuple[int, int]) -> int:
    """Into how many bands a screen can be cut without changing its area resize; 1 if it can't."""
    rows, columns = screen_shape[:2]
    height, width = size
    bands = math.gcd(rows, height)
    shrinks = height <= rows and width <= columns  # enlarging interpolates across bands
    # Only a scale that floating point holds exactly gives every band the same weights.
    exact = (height // bands).bit_count() == 1 and 1 / (height / rows) == rows / height
    whole_words = math.prod(screen_shape) // bands % 8 == 0
    return bands if shrinks and exact and whole_words else 1
