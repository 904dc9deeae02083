"""One Ray cluster for the whole folder. No test module imports Ray: the settings come first."""

import importlib
import sys
from pathlib import Path

import pytest

from tests.ray.simulated import add_node, loopback_settings, simulated_cluster
from tests.support import leaks

NODE_CPUS = 2


def pytest_collection_modifyitems(items):
    """Run these last: other tests fork, and Ray leaves its threads in this process."""
    items.sort(key=lambda item: item.path.parent == Path(__file__).parent)


@pytest.fixture(scope="package")
def ray():
    with loopback_settings(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", list(sys.path))
        find = leaks.Snapshot.leaks
        # Ray keeps spare interpreters of its own, which have not become our actors.
        patch.setattr(
            leaks.Snapshot,
            "leaks",
            lambda *arguments: [leak for leak in find(*arguments) if "ray::IDLE" not in leak],
        )
        yield pytest.importorskip("ray")


@pytest.fixture(scope="package")
def on_ray(ray):
    return importlib.import_module("vecenv.ray")


@pytest.fixture(scope="package")
def _cluster(ray):
    with simulated_cluster(NODE_CPUS, NODE_CPUS) as cluster:
        yield cluster


@pytest.fixture(scope="class")  # For each test, but before the leak check takes its snapshot.
def cluster(_cluster):
    """Two nodes, even after a test has removed one."""
    if not _cluster.worker_nodes:
        add_node(_cluster, NODE_CPUS)
    return _cluster
