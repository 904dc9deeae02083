import functools
import resource

import pytest

from tests.faults.fronts import FRONTS


@pytest.fixture(autouse=True)
def no_core_dumps():
    limits = resource.getrlimit(resource.RLIMIT_CORE)
    resource.setrlimit(resource.RLIMIT_CORE, (0, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_CORE, limits)


@pytest.fixture(params=FRONTS)
def front(request):
    """Each front on two workers. They are forked, which is ten times as quick, unless overruled."""
    return functools.partial(FRONTS[request.param], num_workers=2, context="fork")
