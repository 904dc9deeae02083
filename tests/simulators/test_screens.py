import cv2
import numpy as np
import pytest

from vecenv.simulators.screens import FrameStack


@pytest.mark.parametrize("area", [True, False])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("screen", "size"),
    [
        *(((210, 160), size) for size in [(84, 84), (88, 88), (64, 96), (96, 64), (80, 80)]),
        *(((210, 160), size) for size in [(105, 80), (210, 160), (42, 200), (250, 200), (1, 1)]),
        ((120, 160), (84, 84)),
        ((240, 320), (96, 128)),
        ((35, 21), (14, 10)),
    ],
)
def test_frames_equal_a_whole_resize_however_much_changes(screen, size, channels, area):
    rng = np.random.default_rng(0)
    stack = FrameStack(np.full((*screen, channels), 9, np.uint8), size, 3, area=area, extra="atari")
    method = cv2.INTER_AREA if area else cv2.INTER_LINEAR
    expected = []
    for step, changes in enumerate([0, 1, 50_000, 0, 1, 1, 3, 10, 30, 100, 2]):
        stack.screen.flat[rng.integers(stack.screen.size, size=changes)] = rng.integers(
            256, size=changes
        )
        frame = cv2.resize(stack.screen, size[::-1], interpolation=method)
        frame = frame.reshape(*size, channels).transpose(2, 0, 1)
        if step % 7 == 0:
            stack.fill()
            expected = [frame] * 3
        else:
            stack.push()
            expected = [*expected[1:], frame]
        np.testing.assert_array_equal(stack.frames, np.concatenate(expected))
