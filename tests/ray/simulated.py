"""A real Ray cluster of simulated nodes on this machine, which reaches loopback only.

By default Ray contacts outside addresses, to find its own address, to report usage and to ask for
cloud metadata. Some of the settings against that are read on import, so Ray is imported here.
"""

import contextlib
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

LOOPBACK = "127.0.0.1"


@contextlib.contextmanager
def loopback_settings():
    if "ray" in sys.modules:
        raise RuntimeError("Ray was imported before the settings that keep it on loopback.")
    # Short, because it holds Unix sockets.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        settings = {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "disabled",
            "HOME": home,
            "RAY_TMPDIR": home,
        }
        with mock.patch.dict(os.environ, settings):
            yield


def add_node(cluster, cpus):
    head = {} if cluster.head_node else {"no_monitor": True}
    return cluster.add_node(
        node_ip_address=LOOPBACK,
        include_dashboard=False,
        num_cpus=cpus,
        num_gpus=0,
        resources={"TPU": 0},
        **head,
    )


@contextlib.contextmanager
def simulated_cluster(*cpus):
    """Start a node for each number of CPUs, and join them. Use it within `loopback_settings`."""
    import ray
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        for count in cpus:
            add_node(cluster, count)
        ray.init(address=cluster.address, _node_ip_address=LOOPBACK, logging_level="WARNING")
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()
