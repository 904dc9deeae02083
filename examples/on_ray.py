"""A Pool over the nodes of a Ray cluster, with a random policy and restarts on.

python examples/on_ray.py --address auto    # on a cluster that you have started
python examples/on_ray.py                   # on two simulated nodes, which reach loopback only
"""

import argparse
import contextlib
import os
import tempfile
from pathlib import Path

import gymnasium as gym
from rich.progress import track

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--address", help="of the cluster, as for ray.init")
parser.add_argument("--env", default="CartPole-v1")
parser.add_argument("--num-envs", type=int, default=64)
parser.add_argument("--batches", type=int, default=500)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

with contextlib.ExitStack() as stack:
    if args.address is None:
        # Ray reads these on import. Without them it contacts outside addresses.
        home = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", dir="/tmp"))
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(HOME=home, RAY_TMPDIR=home, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
        os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_USAGE_STATS_REPORT_URL="disabled")

    import ray.cluster_utils

    import vecenv.ray

    if args.address is None:
        cluster = ray.cluster_utils.Cluster()
        stack.callback(cluster.shutdown)
        node = {"num_cpus": 1, "num_gpus": 0, "resources": {"TPU": 0}, "include_dashboard": False}
        cluster.add_node(node_ip_address="127.0.0.1", no_monitor=True, **node)
        cluster.add_node(node_ip_address="127.0.0.1", **node)
        ray.init(address=cluster.address, _node_ip_address="127.0.0.1")
    else:
        ray.init(address=args.address)
    stack.callback(ray.shutdown)

    # From here on, only the class's name differs from a run on one machine.
    env_fns = [lambda: gym.make(args.env)] * args.num_envs
    with vecenv.ray.Pool(env_fns, max(1, args.num_envs // 2), on_failure="restart") as pool:
        pool.action_space.seed(args.seed)
        pool.async_reset(seed=args.seed)
        episodes = 0
        for _ in track(range(args.batches), "Stepping"):
            observations, rewards, terminated, truncated, info = pool.recv()
            pool.send(pool.action_space.sample(), info["env_id"])
            episodes += (terminated | truncated).sum()
        print(f"{episodes} episodes on {len(pool.nodes)} node(s)")
        print(pool.stats())
