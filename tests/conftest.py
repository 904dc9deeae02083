"""Every test runs in a folder of its own, and must leave no process, shared file or descriptor."""

import functools
import gc
import multiprocessing.resource_tracker
import os
import signal
import sys
import uuid

import hypothesis
import psutil
import pytest

from tests.support import leaks
from tests.support.fronts import FRONTS

os.environ.setdefault("MUJOCO_GL", "egl")
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
# A shell's background job ignores SIGINT, and so would the scripts that the Ctrl-C tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)
if leaks.WINDOWS:
    pytest_plugins = ["tests.windows.selection"]
else:
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    collect_ignore = ["windows"]

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    text = "fail, and do not skip, a test that lacks a package"
    parser.addoption("--require-imports", action="store_true", help=text)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _fail_if_a_package_is_missing((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_if_a_package_is_missing((yield), collector.config)


def _fail_if_a_package_is_missing(report, config):
    """No later lane would run a test that `importorskip` skips in `make test`."""
    missing = report.skipped and "could not import" in str(report.longrepr)
    if missing and config.getoption("--require-imports"):
        report.outcome = "failed"
        report.longrepr = f"{report.longrepr[2]}. Mark the test `needs`: see docs/testing.md."
    return report


@pytest.fixture(autouse=True)
def leak_check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if not leaks.WINDOWS:
        multiprocessing.resource_tracker.ensure_running()
    # Whatever the test starts inherits this, and so can be found even as an orphan.
    token = uuid.uuid4().hex
    monkeypatch.setenv(leaks.VARIABLE, token)
    before = leaks.Snapshot(psutil.Process())
    yield
    if before.leaks(token):
        gc.collect()
        assert leaks.eventually(lambda: not before.leaks(token)), before.leaks(token)


@pytest.fixture(params=FRONTS)
def front(request):
    """Builds `AsyncVectorEnv` or `Pool` on two workers.

    In a test marked `fresh`, the workers of the former are fresh interpreters. Each way of failing
    needs such a test. The rest are forked, even where an earlier test has started OpenGL.
    """
    fresh = request.param == "vector" and request.node.get_closest_marker("fresh")
    context = "spawn" if fresh else "fork"
    return functools.partial(FRONTS[request.param], num_workers=2, context=context)


@pytest.fixture(autouse=True)
def one_torch_thread():
    """On a busy machine, torch's threads spend far longer waiting for each other than working."""
    torch = sys.modules.get("torch")
    if torch is None:
        yield
        return
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
