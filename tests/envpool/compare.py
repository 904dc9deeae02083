import gymnasium as gym
import numpy as np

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
        if not (expected.low == np.finfo(np.float64).tiny).all():
            np.testing.assert_array_equal(space.low, expected.low)
            np.testing.assert_array_equal(space.high, expected.high)
    else:
        assert space == expected


def outline(spec):
    if isinstance(spec, tuple):
        return [(name, outline(part)) for name, part in spec._asdict().items()]
    return spec.name, spec.shape, spec.dtype


def assert_same_specs(spec, expected):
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
