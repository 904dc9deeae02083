"""The settings that `tune` tries, and the order in which it tries them."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from vecenv.engine.placement import place
from vecenv.system.cpus import Topology

# Without a fixed count of envs, these many for each core: the first to try, and the bounds.
_USUAL_ENVS, _FEWEST_ENVS, _MOST_ENVS = 8, 2, 32


class Config(NamedTuple):
    num_envs: int
    num_workers: int
    affinity: Literal["auto"] | None = "auto"
    batch_size: int | None = None
    """None steps all envs together, in an `AsyncVectorEnv`. A number means a `Pool`."""

    @property
    def keywords(self) -> dict[str, Any]:
        """The arguments after `env_fns`."""
        keywords: dict[str, Any] = {"batch_size": self.batch_size} if self.batch_size else {}
        keywords["num_workers"] = self.num_workers
        return keywords if self.affinity else {**keywords, "affinity": None}

    def code(self, env_fn: str = "env_fn") -> str:
        front = "Pool" if self.batch_size else "AsyncVectorEnv"
        arguments = ", ".join(f"{name}={value}" for name, value in self.keywords.items())
        return f"envs = vecenv.{front}([{env_fn}] * {self.num_envs}, {arguments})"


class Candidates:
    def __init__(self, topology: Topology, num_envs: int | None) -> None:
        self._topology, self._cores = topology, topology.usable_cores
        self._fixed = num_envs is not None
        envs = num_envs or _USUAL_ENVS * self._cores
        self.default = self._plain(Config(envs, self._cores))

    def openers(self) -> list[Config]:
        """The default, and one change of each kind."""
        default = self.default
        changes = [
            default,
            default._replace(num_workers=0),
            default._replace(num_workers=2 * self._cores),
            default._replace(batch_size=default.num_envs // 2),
        ]
        return list(dict.fromkeys(map(self._plain, changes)))

    def near(self, config: Config) -> list[Config]:
        """Those one change away, the likeliest gains first."""
        return [c for c in dict.fromkeys(map(self._plain, self._changes(config))) if c != config]

    def _changes(self, config: Config) -> Iterator[Config]:
        envs, workers, _, batch = config
        crowded = workers > self._cores
        if crowded:  # Where more workers than cores pay at all, the envs wait, and many more may.
            yield config._replace(num_workers=4 * workers)
        if not self._fixed:
            for count in (envs * 4, envs // 4):
                if _FEWEST_ENVS <= count / self._cores <= _MOST_ENVS:
                    scaled = max(1, workers * count // envs) if crowded else workers
                    yield Config(count, scaled, config.affinity, batch and batch * count // envs)
        yield config._replace(batch_size=None if batch else envs // 2)
        yield config._replace(affinity=None if config.affinity else "auto")
        # One fewer leaves a core to the caller.
        for count in (2 * workers or 1, workers // 2, workers - 1 if not crowded else workers):
            yield config._replace(num_workers=max(count, 0))
        for size in (envs // 4, envs // 2, 3 * envs // 4):
            yield config._replace(batch_size=size)

    def _plain(self, config: Config) -> Config:
        """One form for all configs that would run alike."""
        envs, workers, affinity, batch = config
        workers = min(workers, envs)
        assignments = place(self._topology, envs, workers).assignments if workers else []
        pins = len(assignments) > 1 and assignments[0].cpus is not None
        first_ready = workers and batch and batch < envs
        return Config(envs, workers, affinity if pins else "auto", batch if first_ready else None)
