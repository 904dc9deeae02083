"""Strict comparison with an oracle."""

import numpy as np


def assert_same(found, expected, where="result"):
    """Equal to the bit, with the same types, dtypes, shapes and key order."""
    assert type(found) is type(expected), f"{where}: {found!r} is not {expected!r}"
    if isinstance(expected, dict):
        assert list(found) == list(expected), f"{where}: keys {list(found)} != {list(expected)}"
        for key in expected:
            assert_same(found[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, tuple | list):
        assert len(found) == len(expected), f"{where}: length {len(found)} != {len(expected)}"
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_same(*pair, f"{where}[{index}]")
    elif isinstance(expected, np.ndarray | np.generic):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), where
        if expected.dtype == object:
            assert_same(list(found.flat), list(expected.flat), where)
        else:
            assert found.tobytes() == expected.tobytes(), f"{where}: {found} != {expected}"
    else:
        both_nan = found != found and expected != expected
        assert found == expected or both_nan, f"{where}: {found!r} != {expected!r}"
