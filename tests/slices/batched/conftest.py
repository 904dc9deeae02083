import warnings

import pytest

from vecenv.slices.batched import stack
from vecenv.slices.batched.layer import Layer
from vecenv.slices.batched.wrappers.transforms import Transform


@pytest.fixture(autouse=True)
def gymnasiums_advice_is_ignored():
    for message in ("is out of date", "settotalmass", "share an object", "precision lowered"):
        warnings.filterwarnings("ignore", f".*{message}")


@pytest.fixture
def few_envs_are_batched(monkeypatch):
    """So that a test can be small. It holds for `num_workers=0` and for forked workers."""
    monkeypatch.setattr(stack, "break_even", lambda layers: 1)


@pytest.fixture
def fallbacks(monkeypatch, few_envs_are_batched):
    """The names of the classes whose real code has run in the middle of a batched step."""
    names = []

    def spy(cls, method):
        real = getattr(cls, method)

        def noting(layer, *arguments):
            names.append(type(layer.first).__name__)
            return real(layer, *arguments)

        monkeypatch.setattr(cls, method, noting)

    spy(Layer, "step_each")
    spy(Transform, "one_by_one")
    return names
