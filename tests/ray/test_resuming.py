"""Checkpoints pass between a cluster and one machine."""

import vecenv
from tests.support.compare import assert_same
from tests.support.envs import echoes


def turns(pool, count):
    results = []
    for _ in range(count):
        results.append(batch := pool.recv(timeout=60))
        pool.send(batch[4]["env_id"], batch[4]["env_id"])
    return results


def test_a_pool_with_results_in_flight_resumes_on_a_cluster_and_back(on_ray, cluster):
    options = {"ordered": True, "autoreset_mode": "SameStep"}
    with (
        vecenv.Pool(echoes(3, 2), 2, num_workers=0, **options) as local,
        on_ray.Pool(echoes(3, 2), 2, num_nodes=2, num_workers=2, **options) as remote,
    ):
        local.async_reset(seed=0)
        turns(local, 3)
        remote.load_state_dict(local.state_dict())
        assert_same(turns(remote, 5), turns(local, 5))
        state, expected = remote.state_dict(), turns(local, 5)
        local.load_state_dict(state)
        assert_same(turns(remote, 5), expected)
        assert_same(turns(local, 5), expected)
