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
