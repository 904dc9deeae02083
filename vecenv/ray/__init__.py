"""`AsyncVectorEnv` and `Pool` over the nodes of a Ray cluster. docs/ray.md is the manual."""

from vecenv.validation import require as _require

_require("ray", "ray")

from vecenv.ray.fronts import AsyncVectorEnv, Pool  # noqa: E402

__all__ = ["AsyncVectorEnv", "Pool"]
