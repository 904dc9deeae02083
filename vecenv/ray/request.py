"""What is asked of the cluster, and each node's share of the envs. These are pure functions."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vecenv.engine.options import Options
from vecenv.engine.placement import split
from vecenv.validation import MOST_IN_A_SIZE, positive_seconds, whole_number

RESERVE_SECONDS = 30.0


class Share(NamedTuple):
    envs: range
    workers: range
    """The places of the node's workers in `envs.workers`."""
    options: Options


@dataclasses.dataclass
class Request:
    num_nodes: int | None
    cpus_per_node: int | None
    gpus_per_node: int
    reserve_timeout: float

    def __post_init__(self) -> None:
        for name in ("num_nodes", "cpus_per_node"):
            if getattr(self, name) is not None:
                setattr(self, name, whole_number(name, getattr(self, name), 1, MOST_IN_A_SIZE))
        self.gpus_per_node = whole_number("gpus_per_node", self.gpus_per_node, 0, MOST_IN_A_SIZE)
        self.reserve_timeout = positive_seconds("reserve_timeout", self.reserve_timeout)

    def check(self, num_envs: int, options: Options) -> None:
        """Refuse the options that mean nothing on a cluster."""
        if options.num_workers == 0:
            raise ValueError(
                "num_workers=0 runs the envs in this process. Use the class in `vecenv` for that."
            )
        if options.context == "fork":
            raise ValueError(
                'context="fork" cannot reach another node. Leave it out, and make whatever the '
                "envs need inside their factories."
            )
        if options.devices and max(options.devices) >= self.gpus_per_node:
            raise ValueError(
                f"devices names GPU {max(options.devices)}, but gpus_per_node is "
                f"{self.gpus_per_node}. GPUs are numbered from 0 within those reserved on a node."
            )
        for name, limit in _limits(num_envs, options).items():
            if (self.num_nodes or 1) > limit:
                raise ValueError(
                    f"num_nodes is {self.num_nodes}, but {name} is only {limit}: each node needs "
                    "at least one."
                )

    def settle(
        self, nodes: Sequence[Mapping[str, float]], num_envs: int, options: Options
    ) -> tuple[int, int]:
        """The number of nodes and the CPUs on each, given the resources of the cluster's nodes."""
        fitting = [
            int(node["CPU"])
            for node in nodes
            if node.get("CPU", 0) >= (self.cpus_per_node or 1)
            and node.get("GPU", 0) >= self.gpus_per_node
        ]
        count = self.num_nodes or min(len(fitting) or 1, *_limits(num_envs, options).values())
        smallest = min(sorted(fitting)[-count:], default=1)
        useful = math.ceil(min(num_envs, options.num_workers or num_envs) / count)
        return count, self.cpus_per_node or min(smallest, useful * (options.threads or 1))

    def share_out(self, num_nodes: int, cpus: int, num_envs: int, options: Options) -> list[Share]:
        workers = split(min(num_envs, options.num_workers or num_nodes * cpus), num_nodes)
        slices = split(num_envs, workers[-1].stop)
        cap = options.max_concurrency
        caps = [len(part) for part in split(cap, num_nodes)] if cap else [None] * num_nodes
        devices = options.devices or list(range(self.gpus_per_node)) or None
        return [
            Share(
                range(slices[own[0]].start, slices[own[-1]].stop),
                own,
                dataclasses.replace(
                    options, num_workers=len(own), max_concurrency=own_cap, devices=devices
                ),
            )
            for own, own_cap in zip(workers, caps, strict=True)
        ]


def _limits(num_envs: int, options: Options) -> dict[str, int]:
    limits = {
        "the number of envs": num_envs,
        "num_workers": options.num_workers,
        "max_concurrency": options.max_concurrency,
    }
    return {name: limit for name, limit in limits.items() if limit}
