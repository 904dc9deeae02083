"""The settings that `tune` tries, and the order in which it tries them."""

from typing import Any, Literal, NamedTuple

from vecenv.engine.placement import place
from vecenv.system.cpus import Topology


class Config(NamedTuple):
    """One way to run an env."""

    num_envs: int
    num_workers: int
    affinity: Literal["auto"] | None = "auto"
    batch_size: int | None = None
    """None steps all envs together, in an `AsyncVectorEnv`. A number means a `Pool`."""

    @property
    def keywords(self) -> dict[str, Any]:
        """The keywords for `AsyncVectorEnv` or `Pool`."""
        keywords: dict[str, Any] = {"batch_size": self.batch_size} if self.batch_size else {}
        keywords["num_workers"] = self.num_workers
        return keywords if self.affinity else {**keywords, "affinity": None}

    def code(self, env_fn: str = "env_fn") -> str:
        """The line of Python that builds the envs from the factory `env_fn`."""
        name = "Pool" if self.batch_size else "AsyncVectorEnv"
        arguments = ", ".join(f"{key}={value}" for key, value in self.keywords.items())
        return f"envs = vecenv.{name}([{env_fn}] * {self.num_envs}, {arguments})"


def grid(topology: Topology, num_envs: int | None) -> list[Config]:
    """The configs to try: the default first, and then the others by their chance of a gain."""
    cores = topology.usable_cores
    envs = num_envs or 8 * cores
    # More workers than cores pay where the envs wait, and fewer where the envs are cheap.
    counts = (cores, 0, 4 * cores, cores // 2, 16 * cores)
    configs = [Config(envs, n, batch_size=batch) for n in counts for batch in (None, envs // 2)]
    configs.append(Config(envs, cores, affinity=None))
    if num_envs is None:
        configs += [Config(32 * cores, cores), Config(2 * cores, cores)]
    return list(dict.fromkeys(_canonical(config, topology) for config in configs))


def _canonical(config: Config, topology: Topology) -> Config:
    """One form for all configs that would run alike."""
    envs, workers, affinity, batch = config
    workers = min(workers, envs)
    assignments = place(topology, envs, workers).assignments if workers else []
    pins = len(assignments) > 1 and assignments[0].cpus is not None
    return Config(envs, workers, affinity if pins else "auto", batch if workers and batch else None)
