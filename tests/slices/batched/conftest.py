import contextlib
import warnings

import pytest

from tests.slices.batched.twins import out_of_reach
from vecenv.slices.batched import stack
from vecenv.slices.batched.budget import Budget
from vecenv.slices.batched.cores.core import Core
from vecenv.slices.batched.layer import Layer
from vecenv.slices.batched.wrappers.transforms import Transform


@pytest.fixture(autouse=True)
def gymnasiums_advice_is_ignored():
    for message in ("is out of date", "settotalmass", "share an object", "precision lowered"):
        warnings.filterwarnings("ignore", f".*{message}")


@pytest.fixture
def exposed():
    """For a test of what `num_workers=0` does, where the caller can reach the envs at any time."""


@pytest.fixture(autouse=True)
def as_in_a_worker(request):
    """Other tests use `num_workers=0` only to see the envs, and get the steps that workers take."""
    with contextlib.nullcontext() if "exposed" in request.fixturenames else out_of_reach():
        yield


@pytest.fixture
def few_envs_are_batched(monkeypatch):
    """So that a test can be small. It holds for `num_workers=0` and for forked workers."""
    monkeypatch.setattr(stack, "break_even", lambda cost, saving: 1)
    monkeypatch.setattr(Budget, "allows_batching", lambda budget: True)
    monkeypatch.setattr(Budget, "pay_for_examination", lambda budget: True)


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


@pytest.fixture
def batch_sizes(monkeypatch):
    """How many envs the batched form of the core has taken in each of its steps."""
    sizes, real = [], Core.step

    def counting(core, batch):
        before = core.stepped
        real(core, batch)
        sizes.append(core.stepped - before)

    monkeypatch.setattr(Core, "step", counting)
    return sizes
