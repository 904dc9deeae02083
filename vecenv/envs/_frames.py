"""Resizing and stacking screens."""

import math

import numpy as np

from vecenv.validation import require


class FrameStack:
    """The last `depth` screens, resized, as one (depth * channels, height, width) array.

    The owner draws into `screen`, contiguous bytes of shape (rows, columns, channels), then calls
    `push` or `fill`. `frames` is updated in place, oldest first, with `cv2.resize`'s pixels.

    Area resizing is slow, and most rows of a game's screen stay the same from step to step. From
    210 rows to 84, each band of 5 rows gives 2 rows and affects no others, so only the bands that
    changed are resized, side by side in one call.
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
        cv2 = require("cv2", extra)
        self._resize = cv2.resize
        self._method = cv2.INTER_AREA if area else cv2.INTER_LINEAR
        height, width = size
        channels = screen.shape[2]
        self._size = (width, height)
        self.screen = screen
        self.frames = np.zeros((depth * channels, height, width), np.uint8)

        # NumPy moves overlapping one-dimensional arrays without a temporary.
        flat, frame_size = self.frames.reshape(-1), channels * height * width
        self._older, self._newer = flat[:-frame_size], flat[frame_size:]
        self._newest = self.frames[-channels:]
        self._interleaved = channels > 1
        self._small = (
            np.zeros((height, width, channels), np.uint8)
            if self._interleaved
            else self._newest.reshape(height, width, 1)
        )

        self._bands = _count_bands(screen.shape, size) if area else 1
        if self._bands > 1:
            self._screen_bands = self.screen.reshape(self._bands, -1)
            self._small_bands = self._small.reshape(self._bands, -1)
            self._words = self._screen_bands.view(np.uint64)
            self._last_words = np.zeros_like(self._words)  # black, as `frames` is
            self._differs = np.zeros(self._words.shape, bool)
            # Each band's flags as one byte string: comparing those beats `any(axis=1)`.
            self._band_differs = self._differs.view(f"S{self._words.shape[1]}").reshape(-1)
            self._batches = self._cut_batches()

    def push(self) -> None:
        """Drop the oldest frame and append `screen`."""
        self._older[:] = self._newer
        if self._bands > 1:
            self._resize_changes()
        else:
            self._resize(self.screen, self._size, self._small, 0, 0, self._method)
        if self._interleaved:
            self._newest[:] = self._small.transpose(2, 0, 1)

    def fill(self) -> None:
        """Replace every frame with `screen`."""
        self.push()
        self.frames.reshape(-1, *self._newest.shape)[:-1] = self._newest

    def _resize_changes(self) -> None:
        np.not_equal(self._words, self._last_words, self._differs)
        (changed,) = self._band_differs.nonzero()
        if len(changed):
            self._last_words[:] = self._words
            bands, image, size, small_image, small_bands = self._batches[len(changed)]
            self._screen_bands.take(changed, 0, bands, "clip")  # "raise" would buffer the output
            self._resize(image, size, small_image, 0, 0, self._method)
            self._small_bands[changed] = small_bands

    def _cut_batches(self) -> dict[int, tuple]:
        """Views of two scratch images, for each number of changed bands."""
        large, small = np.zeros_like(self._screen_bands), np.zeros_like(self._small_bands)
        batches = {}
        for count in range(1, self._bands + 1):
            image = large[:count].reshape(-1, *self.screen.shape[1:])
            small_image = small[:count].reshape(-1, *self._small.shape[1:])
            size = (self._size[0], len(small_image))
            batches[count] = (large[:count], image, size, small_image, small[:count])
        return batches


def _count_bands(screen_shape: tuple[int, ...], size: tuple[int, int]) -> int:
    """Into how many bands a screen can be cut without changing its area resize; 1 if it can't."""
    rows, columns, channels = screen_shape
    height, width = size
    bands = math.gcd(rows, height)
    shrinks = height <= rows and width <= columns  # enlarging interpolates across bands
    # Only a scale that floating point holds exactly gives every band the same weights.
    exact = (height // bands).bit_count() == 1 and 1 / (height / rows) == rows / height
    whole_words = rows // bands * columns * channels % 8 == 0
    return bands if shrinks and exact and whole_words else 1
