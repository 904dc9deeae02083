import numpy as np
import pytest

import vecenv.envpool as envpool
from tests.envpool.compare import IN_PROCESS, assert_plays_as_envpool, assert_same, each_id
from tests.envs.oracle import real_envpool
from vecenv.envpool.tasks import minigrid


@pytest.mark.parametrize(
    ("task_id", "options"),
    [
        ("MiniGrid-Empty-5x5-v0", {"max_episode_steps": 12, "agent_view_size": 5}),
        ("MiniGrid-DistShift1-v0", {}),
    ],
)
def test_a_fixed_level_is_envpools_to_the_bit(task_id, options):
    actions = [2, 2, 1, 2, 2, *np.random.default_rng(0).integers(7, size=60)]  # First, the goal.
    assert_plays_as_envpool(task_id, 0.0, actions, **options)


def missions(envs, resets):
    batches = [envs.reset() for _ in range(resets)]
    return {
        text: number
        for observations, info in batches
        for text, number in zip(
            envs.decode_mission(observations["mission"]), info["mission_id"].tolist(), strict=True
        )
    }


USUAL = [
    *("MiniGrid-Fetch-5x5-N2-v0", "MiniGrid-GoToDoor-5x5-v0", "MiniGrid-GoToObject-6x6-N2-v0"),
    *("MiniGrid-PutNear-6x6-N2-v0", "MiniGrid-UnlockPickup-v0", "BabyAI-GoToObjS4-v0"),
]


@pytest.mark.parametrize("task_id", each_id(minigrid.IDS, USUAL))
def test_missions_have_envpools_words_and_numbers(task_id, capsys):
    numbered = task_id.split("-")[1] in minigrid._MISSIONS and task_id.startswith("MiniGrid")
    many = 50 if numbered else 1
    oracle = real_envpool("make_gym", task_id, num_envs=many)
    expected = missions(oracle, many)
    with envpool.make_gym(task_id, **IN_PROCESS) as envs:
        found = missions(envs, many)
        assert_same(envs.step([0]), real_envpool("make_gym", task_id).step(np.array([0])), np.inf)
    if numbered:
        shared = found.keys() & expected.keys()
        assert len(shared) >= 6 and all(found[text] == expected[text] for text in shared)
    else:
        assert [*found.values()] == [*expected.values()]
    assert capsys.readouterr().out == ""


def test_babyai_ends_at_the_missions_own_limit_unless_given_one():
    for options, limit in [({}, 16), ({"max_episode_steps": 3}, 3)]:
        oracle = real_envpool("make_gym", "BabyAI-GoToObjS4-v0", **options)
        with envpool.make_gym("BabyAI-GoToObjS4-v0", **options, **IN_PROCESS) as envs:
            for pool in (envs, oracle):
                truncated = [pool.step(np.array([6]))[3][0] for _ in range(limit + 1)]
                assert truncated == [False] * limit + [True]


def test_a_mission_is_never_cut_short():
    with (
        envpool.make_gym("MiniGrid-Empty-5x5-v0", mission_bytes=8, **IN_PROCESS) as envs,
        pytest.raises(ValueError, match="mission_bytes=8"),
    ):
        envs.reset()
