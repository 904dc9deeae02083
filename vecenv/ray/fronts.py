"""The local classes, with a cluster behind them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from gymnasium import Env

from vecenv import pool, vector
from vecenv.collector import collector
from vecenv.engine.ledger import Ledger
from vecenv.engine.protocol import EngineConfig
from vecenv.engine.trial import Trial
from vecenv.isolation.randomness import Randomness
from vecenv.mirror.snapshot import pack_for_nodes
from vecenv.ray.cluster import Cluster
from vecenv.ray.hosts import Surroundings
from vecenv.ray.link import NodeInfo
from vecenv.ray.request import RESERVE_SECONDS, Request
from vecenv.ray.supervisor import ScriptCopy


class _Launcher:
    """A `Launcher`. See that class for what each method promises."""

    def __init__(self, request: Request, env_fns: Sequence[Callable], recorded: bool) -> None:
        self._request = request
        recipe = pack_for_nodes(env_fns, recorded=recorded)
        self._script = ScriptCopy(recipe, Surroundings.of_this_process())

    def open(self, config: EngineConfig, ledger: Ledger) -> Cluster:
        config.remedies.fresh = False
        self.cluster = Cluster(self._request, self._script, config, ledger)
        return self.cluster

    def shortage(self, workers: int) -> None:
        """Each node refuses for itself."""

    def stop_forking(self, reason: str, script_is_unchanged: bool) -> None:
        """No node forks."""

    def close(self) -> None:
        """The recipe holds nothing open."""


class _OnRay:
    def __init__(
        self,
        env_fns: Iterable[Callable[[], Env]],
        *arguments: Any,
        num_nodes: int | None = None,
        cpus_per_node: int | None = None,
        gpus_per_node: int = 0,
        reserve_timeout: float = RESERVE_SECONDS,
        **keywords: Any,
    ) -> None:
        self._request = Request(num_nodes, cpus_per_node, gpus_per_node, reserve_timeout)
        super().__init__(env_fns, *arguments, **keywords)  # type: ignore[call-arg]

    def _open_backend(
        self, env_fns: Sequence[Callable], config: EngineConfig, ledger: Ledger
    ) -> Trial:
        self._request.check(len(env_fns), config.options)
        self._launcher = _Launcher(self._request, env_fns, config.options.record_dir is not None)
        config = config._replace(randomness=Randomness.of_the_script(env_fns))
        return Trial(self._launcher, len(env_fns), config, ledger)

    @property
    def nodes(self) -> list[NodeInfo]:
        """Each node's `node_id`, `address`, `env_ids`, `actor`, and the actor's `pid`."""
        return self._launcher.cluster.nodes


class AsyncVectorEnv(_OnRay, vector.AsyncVectorEnv):  # type: ignore[misc]
    """`vecenv.AsyncVectorEnv`, with its envs shared out over the cluster that `ray.init` joined.

    It also takes `num_nodes`, `cpus_per_node` and `gpus_per_node`, and waits `reserve_timeout`
    seconds for the cluster to supply them, through a placement group.

    - `num_workers` and `max_concurrency` count over all nodes, and each node needs at least 1.
    - `affinity` applies to each machine, and `devices` counts within a node's GPUs.
    - `processes` is empty, since no worker is the caller's child.
    - Workers get the caller's environment variables, except those that describe a machine (`PATH`,
      `HOME`, `RAY_*`, `*_VISIBLE_DEVICES` and the like), and its folder and `sys.path` where those
      exist on the node.
    - A node cannot ask the caller for anything. So each global of the script and of the user's
      modules is sent ahead, if it is under 8 MB or a factory or registration uses it. Using another
      is an error that names it. A read-only `np.memmap` is sent by value, and a log handler with an
      open file writes to stderr.
    - A lost actor is rebuilt wherever Ray has room, even beside another, and that counts as one
      restart for each of its workers. With no room within `reserve_timeout`, the error is raised.
    """


class Pool(_OnRay, pool.Pool):
    """`vecenv.Pool`, with the further keywords of `vecenv.ray.AsyncVectorEnv`.

    A node sends its results once it has a batch of them or has nothing else to do, and otherwise
    after 50 ms. That is the longest that a slow env holds back those of other workers.
    """


class Collector(_OnRay, collector.Collector):
    """`vecenv.Collector`, with the further keywords of `vecenv.ray.AsyncVectorEnv`.

    Each node is sent the policy and `params` once for a rollout, and answers with its part of the
    batch. A node that is lost takes the steps of its unfinished rollout with it. Its replacement
    takes them again, after one row that is marked as restarted.
    """
