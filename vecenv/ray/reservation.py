"""The placement group that holds an engine's CPUs and GPUs, and the actors started in it."""

import os
import time
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from vecenv.errors import VecEnvError
from vecenv.ray.actor import Node
from vecenv.ray.link import MAX_CALLS
from vecenv.ray.request import Request
from vecenv.system.clock import running_time

# Ray kills the children of an actor that is ended. One of them is the guardian, which must outlive
# the actor to close the envs and remove the shared files.
_ACTOR_VARIABLES = {"RAY_kill_child_processes_on_worker_exit": "false"}
_RETRY_SECONDS = 0.2


def node_resources() -> list[dict[str, float]]:
    if ray.util.client.ray.is_connected():
        raise VecEnvError(
            "vecenv.ray does not work through Ray Client (a ray:// address), which would relay "
            "every step through a proxy. Run the script on a node of the cluster, as `ray job "
            'submit` does, with ray.init(address="auto").'
        )
    # Most of Ray's functions would start a cluster of their own here.
    if not ray.is_initialized():
        raise VecEnvError(
            'This process has not joined a Ray cluster. Call ray.init(address="auto") first: '
            "vecenv.ray never starts one."
        )
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


class Reservation:
    """One bundle per node. Nothing is held until `acquire`."""

    def __init__(self, request: Request, num_nodes: int, cpus: int) -> None:
        self._num_nodes, self._cpus, self._gpus = num_nodes, cpus, request.gpus_per_node
        self.timeout = request.reserve_timeout
        self._group: Any = None
        self._pid = os.getpid()
        self._worker = ray._private.worker.global_worker
        self._session = self._worker.worker_id

    @property
    def connected(self) -> bool:
        """False in a fork, and after `ray.shutdown()`. Ray must then be left alone."""
        return (
            os.getpid() == self._pid
            and self._worker.connected
            and self._worker.worker_id == self._session
        )

    def acquire(self) -> None:
        # Under STRICT_SPREAD, the bundle of a lost node could only move to an unused one. So the
        # spread is left to Ray's best effort, and checked here.
        deadline = running_time() + self.timeout
        bundle = {"CPU": float(self._cpus)} | ({"GPU": float(self._gpus)} if self._gpus else {})
        while running_time(2 * _RETRY_SECONDS) < deadline:
            self._group = ray.util.placement_group([bundle] * self._num_nodes, strategy="SPREAD")
            while not (ready := self._group.wait(1)) and running_time(1.5) < deadline:
                pass
            if ready:
                homes = ray.util.placement_group_table(self._group)["bundles_to_node_id"]
                if len(set(homes.values())) == self._num_nodes:
                    return
            self.release()
            time.sleep(_RETRY_SECONDS)
        raise VecEnvError(
            f"{self.shortfall(self._num_nodes)} Lower num_nodes, cpus_per_node or gpus_per_node, "
            "or raise reserve_timeout if nodes are on their way."
        )

    def is_whole(self) -> bool:
        """False while the bundle of a lost node has nowhere to go."""
        return ray.util.placement_group_table(self._group)["state"] == "CREATED"

    def shortfall(self, num_nodes: int) -> str:
        nodes, free = node_resources(), ray.available_resources()
        cpus, gpus = (
            ", ".join(f"{node.get(name, 0):g}" for node in nodes) for name in ("CPU", "GPU")
        )
        return (
            f"The cluster did not supply {num_nodes} node(s) with {self._cpus} CPU(s) and "
            f"{self._gpus} GPU(s) each within reserve_timeout={self.timeout:g} s. Its "
            f"{len(nodes)} node(s) have [{cpus}] CPUs and [{gpus}] GPUs, of which "
            f"{free.get('CPU', 0):g} and {free.get('GPU', 0):g} are free."
        )

    def launch(self, bundle: int) -> Any:
        """Start an actor. If the bundle's node is gone, Ray moves it to wherever there is room."""
        return _Actor.options(
            num_cpus=self._cpus,
            num_gpus=self._gpus,
            max_concurrency=MAX_CALLS + 1,  # One thread is kept for `close`.
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, bundle),
            runtime_env={"env_vars": _ACTOR_VARIABLES},
            enable_task_events=False,
        ).remote()

    def release(self) -> None:
        group, self._group = self._group, None
        if group is not None and self.connected:
            ray.util.remove_placement_group(group)


_Actor: Any = ray.remote(Node)
