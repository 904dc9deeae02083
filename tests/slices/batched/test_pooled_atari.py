"""The core of `vecenv.envs.AtariEnv` against the env's own steps, which equal EnvPool's."""

from functools import partial

import numpy as np
import pytest

from tests.slices.batched.twins import twins
from tests.support.compare import assert_same
from tests.support.lockstep import DISABLED, NEXT_STEP, SAME_STEP, record
from vecenv import AsyncVectorEnv
from vecenv.envpool.tasks.atari import IDS
from vecenv.envs import AtariEnv

pytestmark = pytest.mark.usefixtures("few_envs_are_batched")


@pytest.mark.parametrize(
    ("game", "steps", "mode", "options"),
    [
        ("breakout", 450, NEXT_STEP, {"frame_skip": 5}),  # Games end in each of the frames.
        ("breakout", 200, SAME_STEP, {"episodic_life": True, "reward_clip": True, "frame_skip": 2}),
        ("air_raid", 50, DISABLED, {"max_episode_steps": 20, "stack_num": 1}),
    ],
)
def test_games_equal_the_envs_own(game, steps, mode, options, fallbacks):
    with twins(partial(AtariEnv, game, **options), 3, mode) as pair:
        pair.play(steps)
        pair.play(3, list)
        pair.assert_same_objects()
        assert (pair.kind, fallbacks, pair.ends >= 3) == ("atari", [], True)


@pytest.mark.slow
@pytest.mark.parametrize("game", IDS.values())
def test_every_game_equals_the_envs_own(game):
    with twins(partial(AtariEnv, game, max_episode_steps=300), 2) as pair:
        pair.play(400)
        assert pair.kind == "atari"


def test_the_envs_own_steps_may_come_in_between_and_a_checkpoint_resumes():
    factory = partial(AtariEnv, "space_invaders")
    with twins(factory, 2) as pair, AsyncVectorEnv([factory] * 2, num_workers=0) as resumed:
        for dtype in (None, object, None):
            pair.play(15, dtype)
        record(resumed, 5)
        resumed.load_state_dict(pair.ours.state_dict())
        for _ in range(15):
            actions = pair.actions()
            assert_same(resumed.step(actions), pair.step(actions))
        with pytest.raises(ValueError, match="env 1"):
            pair.ours.step(np.array([0, 6]))


@pytest.mark.parametrize("option", ["gray_scale", "use_inter_area_resize"])
def test_other_images_take_the_plain_path(option):
    with AsyncVectorEnv([partial(AtariEnv, "pong", **{option: False})], num_workers=0) as envs:
        assert "other images than the usual ones" in envs.stats().workers[0].reason


def test_every_tile_has_the_weights_of_a_whole_resize():
    cv2 = pytest.importorskip("cv2")

    def weights(columns, width):
        impulses = np.eye(columns, dtype=np.float32)
        return cv2.resize(impulses, (width, columns), interpolation=cv2.INTER_AREA)

    assert np.array_equal(weights(160, 84), np.kron(np.eye(4), weights(40, 21)))
