import warnings

import gymnasium as gym
import numpy as np
import pytest

import vecenv.envpool as envpool
from tests.envs.oracle import real_envpool

IN_PROCESS = {"num_workers": 0}


def assert_same(found, expected, tolerance=0.0, where="result"):
    """Nested results have equal keys, in order, and equal dtypes, shapes and values."""
    if isinstance(expected, dict):
        assert list(found) == list(expected), where
        for key in expected:
            assert_same(found[key], expected[key], tolerance, key)
    elif isinstance(expected, tuple):
        assert getattr(found, "_fields", None) == getattr(expected, "_fields", None)
        for k, pair in enumerate(zip(found, expected, strict=True)):
            assert_same(*pair, tolerance, f"{where}[{k}]")
    else:
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), where
        if tolerance == 0:
            np.testing.assert_array_equal(found, expected, where)
        elif tolerance < np.inf:
            np.testing.assert_allclose(found, expected, tolerance, tolerance, err_msg=where)


def assert_same_space(space, expected):
    assert type(space) is type(expected)
    if isinstance(space, gym.spaces.Dict):
        assert list(space) == list(expected)
        for key in space:
            assert_same_space(space[key], expected[key])
    elif isinstance(space, gym.spaces.Box):
        assert (space.shape, space.dtype) == (expected.shape, expected.dtype)
        # Where EnvPool sets no bounds, its lower one is the smallest positive float.
        if not (expected.low == np.finfo(np.result_type(space.dtype, np.float32)).tiny).all():
            np.testing.assert_array_equal(space.low, expected.low)
            np.testing.assert_array_equal(space.high, expected.high)
    else:
        assert space == expected


def outline(spec):
    if isinstance(spec, tuple):
        return [(name, outline(part)) for name, part in spec._asdict().items()]
    return spec.name, spec.shape, spec.dtype


def assert_same_specs(spec, expected):
    if spec.id != "FrankaKitchen-v1":  # EnvPool's spec is flat there, unlike its observations.
        assert outline(spec.observation_spec()) == outline(expected.observation_spec())
    assert outline(spec.action_spec()) == outline(expected.action_spec())
    assert forms(spec.state_array_spec) == forms(expected.state_array_spec)
    assert forms(spec.action_array_spec) == forms(expected.action_array_spec)


def forms(specs):
    """EnvPool marks the players' axis in most families, and holds ViZDoom's choices as floats."""
    return [
        (key, np.int32 if spec.is_discrete else spec.dtype, [n for n in spec.shape if n != -1])
        for key, spec in specs.items()
    ]


def assert_specified_as_in_envpool(task_id):
    expected = real_envpool("make_spec", task_id)
    spec = envpool.make_spec(task_id)
    with warnings.catch_warnings(action="ignore"):  # EnvPool needs Python 3.11, which has `action`
        assert_same_space(spec.observation_space, expected.observation_space)
        assert_same_space(spec.action_space, expected.action_space)
    assert_same_specs(spec, expected)
    assert spec.reward_threshold == expected.reward_threshold

    defaults = expected.config._asdict()
    ours_alone = {"reward_threshold", "game_args"}
    for name, value in spec.config._asdict().items():
        if isinstance(value, dict):
            assert value.keys() == defaults[name].keys()
            assert all(value[key] == pytest.approx(defaults[name][key]) for key in value)
        elif name not in ours_alone and not name.endswith("_path"):
            assert value == pytest.approx(defaults[name]), name


def each_id(ids, usual):
    """Parameters for all of a family's ids, with those that are not `usual` in the slow form."""
    assert set(usual) <= set(ids)
    return [pytest.param(each, marks=() if each in usual else pytest.mark.slow) for each in ids]


def assert_plays_as_envpool(task_id, tolerance=np.inf, actions=None, **options):
    """Both flavours' results have EnvPool's form, and its values to within `tolerance`."""
    for make in ("make_gym", "make_dm"):
        oracle = real_envpool(make, task_id, **options)
        with getattr(envpool, make)(task_id, **options, **IN_PROCESS) as envs:
            assert_same(envs.reset(), oracle.reset(), tolerance)
            assert_same(envs.reset([]), oracle.reset(np.zeros(0, np.int32)))
            idle = np.zeros((3, *envs.spec.action_space.shape))
            for action in np.array(idle if actions is None else actions)[:, None]:
                assert_same(envs.step(action), oracle.step(action), tolerance)
