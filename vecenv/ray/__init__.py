"""`AsyncVectorEnv`, `Pool` and `Collector` over the nodes of a Ray cluster. See docs/ray.md."""

from vecenv.validation import require as _require

_require("ray", "ray")

from vecenv.ray.fronts import AsyncVectorEnv, Collector, Pool  # noqa: E402

__all__ = ["AsyncVectorEnv", "Collector", "Pool"]
