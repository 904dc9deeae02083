"""Atari's usual frame, for several emulators at once, with work only on the tiles that change.

Resizing 210 by 160 pixels to 84 by 84 by area turns each tile of 5 by 40 into 2 by 21, whatever
lies around it. In a step of Breakout or Pong, under ten of the 168 tiles change.
"""

import functools
from typing import Any

import numpy as np
from numpy import ndarray, uint8, uint64

from vecenv.validation import require

FRAME = (84, 84)
_BANDS, _ACROSS = 42, 4
_TILE, _SMALL_TILE = (5, 40), (2, 21)


class PooledScreens:
    """For each of some emulators of one game, the maximum of two grey screens, resized.

    It takes colour numbers, which are read in a thirtieth of the time that greys take, and learns
    their palette from the emulators. All that it keeps follows from the screens last taken, so the
    envs may be reset or stepped meanwhile.
    """

    def __init__(self, count: int, rows: int) -> None:
        self._cv2 = require("cv2", "atari")
        bands = -(-rows // _TILE[0])  # A few games have more rows than are used.
        self._tiles = np.zeros((2, count, bands, _TILE[0], _ACROSS, _TILE[1]), uint8)
        screens = self._tiles.reshape(2, count, bands * _TILE[0], -1)
        self.earlier, self.later = ([*each[:, :rows]] for each in screens)
        """Where each emulator puts its screens."""
        self._words = self._tiles.view(uint64)
        self._pairs = [*zip(*self._words.reshape(2, count, -1), strict=True)]
        self._differs = np.zeros((count, self._words[0, 0].size), bool)
        self._due = np.zeros((count, bands, _ACROSS), uint8)
        """In how many more steps each tile must be resized."""
        self._palette, self._learnt = np.zeros(256, uint8), b""
        self._small = np.zeros((count, _BANDS, _SMALL_TILE[0], _ACROSS, _SMALL_TILE[1]), uint8)
        self.frames = [*self._small.reshape(count, *FRAME)]

    def compare(self, which: int, emulators: dict[int, Any]) -> None:
        """Note the tiles in which the two screens differ, and learn any new colours in them.

        Args:
            which: The screen that was just taken: 0 for the earlier, 1 for the later.
            emulators: Each emulator that still shows that screen, by its index here.
        """
        for place, differs in zip(emulators, self._differs):  # noqa: B905
            earlier, later = self._pairs[place]
            np.not_equal(earlier, later, differs)
        (changed,) = self._differs[: len(emulators)].ravel().nonzero()
        chosen, band, row, across, word = np.unravel_index(changed, self._words.shape[1:])
        places = np.fromiter(emulators, np.intp)[chosen]
        # What differs between a step's two screens may also be pooled differently in the next.
        self._due[places, band, across] = 1 + which
        colours = self._words[which, places, band, row, across, word].tobytes()
        for ale in emulators.values():
            if not (colours := colours.translate(None, self._learnt)):
                break
            self._learn(ale)

    def _learn(self, ale: Any) -> None:
        colours, first = np.unique(ale.getScreen(), return_index=True)
        self._palette[colours] = ale.getScreenGrayscale().take(first)
        self._learnt = bytes({*self._learnt, *colours.tolist()})

    def resize(self, emulators: dict[int, Any]) -> None:
        """Bring the `frames` of these emulators up to date."""
        places = np.fromiter(emulators, np.intp)
        due = self._due[places]
        self._due[places] = due >> 1
        chosen, band, across = due[:, :_BANDS].nonzero()
        if len(chosen):
            places = places[chosen]
            numbers = self._tiles[:, places, band, :, across]
            greys = self._cv2.LUT(numbers.reshape(len(chosen), -1), self._palette)
            earlier, later = greys.reshape(len(chosen), 2, -1).swapaxes(0, 1)
            self._small[places, band, :, across] = _shrunk(self._cv2, np.maximum(earlier, later))


def _shrunk(cv2: Any, tiles: ndarray) -> ndarray:
    size = _SMALL_TILE[1], len(tiles) * _SMALL_TILE[0]
    column = cv2.resize(tiles.reshape(-1, _TILE[1]), size, None, 0, 0, cv2.INTER_AREA)
    return column.reshape(-1, *_SMALL_TILE)


@functools.cache
def tiles_are_exact() -> bool:
    """A build of OpenCV might round a narrow image otherwise, as with fused multiplications."""
    cv2 = require("cv2", "atari")
    bands = 8 * _BANDS
    noise = np.random.default_rng(0).integers(256, size=(bands, 5, _ACROSS, 40), dtype=uint8)
    whole = cv2.resize(noise.reshape(-1, 160), (84, 2 * bands), None, 0, 0, cv2.INTER_AREA)
    tiles = _shrunk(cv2, noise.swapaxes(1, 2).reshape(-1, *_TILE))
    return np.array_equal(tiles.reshape(bands, _ACROSS, 2, 21).swapaxes(1, 2).ravel(), whole.flat)
