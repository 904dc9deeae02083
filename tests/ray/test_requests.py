"""What is asked of the cluster, and what is refused."""

import subprocess
import sys
import types
from functools import partial

import pytest

import vecenv
from tests.support.envs import Echo, echoes
from tests.support.fronts import takes
from vecenv.engine.options import Options
from vecenv.system.cpus import Cpu, Topology


def test_importing_vecenv_does_not_load_ray_and_a_missing_ray_is_explained():
    code = "import sys; sys.modules['ray'] = None; from vecenv import *; import vecenv.ray"
    errors = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "Install vecenv's `ray` extra" in errors.splitlines()[-1]


def test_no_cluster_is_ever_started(ray, on_ray, monkeypatch):
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("ray.init was called"))
    with pytest.raises(vecenv.VecEnvError, match="has not joined a Ray cluster"):
        on_ray.Pool(echoes(2))


def test_ray_client_is_refused(ray, on_ray, monkeypatch):
    """A stand-in takes the place of the connection that `ray.init("ray://...")` would make."""
    connection = types.SimpleNamespace(is_connected=lambda: True)
    monkeypatch.setattr(ray.util.client.ray.get_context(), "client_worker", connection)
    with pytest.raises(vecenv.VecEnvError, match=r"Ray Client .* `ray job submit`"):
        on_ray.AsyncVectorEnv(echoes(2))


@pytest.mark.parametrize("name", ["num_nodes", "cpus_per_node", "gpus_per_node", "reserve_timeout"])
def test_an_absurd_request_is_refused_by_name(on_ray, name):
    with pytest.raises(ValueError, match=name):
        on_ray.Pool(echoes(2), **{name: 10**12})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_nodes": 0}, "num_nodes must be an integer"),
        ({"cpus_per_node": 1.5}, "cpus_per_node must be an integer"),
        ({"gpus_per_node": -1}, "gpus_per_node must be an integer"),
        ({"reserve_timeout": None}, "reserve_timeout must be a positive number"),
        ({"num_nodes": 5}, "the number of envs is only 4"),
        ({"num_nodes": 2, "num_workers": 1}, "num_workers is only 1"),
        ({"num_nodes": 2, "max_concurrency": 1}, "max_concurrency is only 1"),
        ({"num_workers": 0}, "in this process"),
        ({"context": "fork"}, "cannot reach another node"),
        ({"devices": [1], "gpus_per_node": 1}, "names GPU 1, but gpus_per_node is 1"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(on_ray, options, message):
    with pytest.raises(ValueError, match=message):
        on_ray.AsyncVectorEnv(echoes(4), **options)


def test_a_factory_that_cannot_be_pickled_is_named(on_ray):
    with pytest.raises(ValueError, match="factory of env 1 cannot be pickled"):
        on_ray.Pool([Echo, partial(Echo, (row for row in "ab"))])


@pytest.mark.parametrize(
    "options", [{"num_nodes": 3, "cpus_per_node": 1}, {"cpus_per_node": 3}, {"gpus_per_node": 1}]
)
def test_what_the_cluster_lacks_is_an_error_in_bounded_time(ray, on_ray, cluster, options):
    with (
        takes(20),
        pytest.raises(vecenv.VecEnvError, match=r"did not supply .* have \[2, 2\] CPUs"),
    ):
        on_ray.Pool(echoes(4), reserve_timeout=0.3, **options)
    assert {group["state"] for group in ray.util.placement_group_table().values()} == {"REMOVED"}


def test_the_defaults_use_every_node_that_fits_and_no_more_cpus_than_envs(on_ray):
    from vecenv.ray.request import Request

    nodes = [{}, {"CPU": 8}, {"CPU": 16, "GPU": 1}, {"CPU": 32, "GPU": 2}]
    assert Request(None, None, 0, 1).settle(nodes, 100, Options()) == (3, 8)
    assert Request(None, None, 0, 1).settle(nodes, 9, Options()) == (3, 3)
    assert Request(None, None, 1, 1).settle(nodes, 100, Options()) == (2, 16)
    assert Request(1, None, 0, 1).settle(nodes, 100, Options()) == (1, 32)
    assert Request(None, 20, 0, 1).settle(nodes, 100, Options()) == (1, 20)


def test_workers_gpus_and_concurrency_are_shared_out_over_the_nodes(on_ray):
    from vecenv.ray.request import Request

    shares = Request(2, 4, 2, 1).share_out(2, 4, 10, Options(num_workers=5, max_concurrency=3))
    assert [share.envs for share in shares] == [range(6), range(6, 10)]
    found = [(s.options.num_workers, s.options.max_concurrency, s.options.devices) for s in shares]
    assert found == [(3, 2, [0, 1]), (2, 1, [0, 1])]


def test_actors_on_one_machine_never_get_the_same_cpu(on_ray):
    from vecenv.ray.hosts import Host, share_cpus

    eight = Topology(tuple(Cpu(0, cpu, cpu) for cpu in range(8)))
    a, b = (Host(None, 0, machine, eight) for machine in "ab")
    low, high = [0, 1, 2, 3], [4, 5, 6, 7]
    assert share_cpus([(a, 2), (b, 2), (a, 2)], "auto", {}) == [low, low + high, high]
    assert share_cpus([(a, 2)], "auto", {"a": set(high)}) == [low]
    assert share_cpus([(a, 2)], "auto", {"a": set(low + high)}) == [None]
    assert share_cpus([(a, 5), (a, 5)], "auto", {}) == [None, None]
    assert share_cpus([(a, 3), (a, 3)], [2, 5], {}) == [[2], [5]]
    assert share_cpus([(a, 1)], None, {}) == [None]
