"""Reading an Atari screen in grey."""

from __future__ import annotations

from typing import Any

import numpy as np

_UNKNOWN = 255  # a palette that did hold this grey would be read correctly, only slowly


class GreyScreen:
    """`ALEInterface.getScreenGrayscale`, converting only the pixels that changed since last time.

    The emulator hands over palette indices twenty times as fast as greys. It doesn't expose the
    palette, so that is learnt from full conversions, whenever a new colour appears.
    """

    def __init__(self, ale: Any) -> None:
        self._read_indices, self._read_greys = ale.getScreen, ale.getScreenGrayscale
        self._palette = bytearray([_UNKNOWN]) * 256
        self._greys = ale.getScreenGrayscale()
        self._grey_words = _words(self._greys)
        last, spare = ale.getScreen(), ale.getScreen()
        self._last, self._spare = (last, _words(last)), (spare, _words(spare))
        self._differs = np.zeros(len(self._grey_words), bool)
        self._most_changes = len(self._differs) // 4  # beyond this, a full conversion is faster

    def read(self) -> np.ndarray:
        """The current screen, in an array that the next call overwrites."""
        indices, words = current = self._spare
        self._read_indices(indices)
        (changed,) = np.not_equal(words, self._last[1], self._differs).nonzero()
        self._spare, self._last = self._last, current
        if len(changed) > self._most_changes:
            self._read_greys(self._greys)
        elif len(changed):
            greys = words[changed].tobytes().translate(self._palette)
            if _UNKNOWN in greys:
                self._read_greys(self._greys)
                np.frombuffer(self._palette, np.uint8)[indices] = self._greys
            else:
                self._grey_words[changed] = np.frombuffer(greys, np.uint64)
        return self._greys


def _words(image: np.ndarray) -> np.ndarray:
    return image.reshape(-1).view(np.uint64)
