"""EnvPool's API and task ids: `import vecenv.envpool as envpool`. See docs/envpool.md."""

import contextlib
from typing import Any

from vecenv.envpool.base import EnvPool
from vecenv.envpool.gymnasium_pool import GymnasiumEnvPool
from vecenv.envpool.legacy_pool import LegacyEnvPool
from vecenv.envpool.settings import PoolSettings
from vecenv.envpool.spec import EnvSpec
from vecenv.envpool.tasks import list_all_envs
from vecenv.validation import require

__version__ = "1.2.5"
"""The version of EnvPool whose API this is, since programs compare it."""

__all__ = [
    "EnvPool",
    "EnvSpec",
    "GymnasiumEnvPool",
    "list_all_envs",
    "make",
    "make_dm",
    "make_gym",
    "make_gymnasium",
    "make_spec",
]


def make(task_id: str, env_type: str, **options: Any) -> EnvPool:
    """Start a pool of a task's envs.

    Args:
        task_id: One of `list_all_envs()`, or any id that Gymnasium knows.
        env_type: "gym" or "gymnasium" for `make_gymnasium`, and "dm" for `make_dm`.
        **options: EnvPool's (`num_envs`, `batch_size`, `num_threads`, `seed`, ...), the task's, and
            vecenv's engine options (`on_failure`, `step_timeout`, ...).

    Raises:
        ValueError: The id is unknown, or an option has a value that is not supported.
        TypeError: The task has no such option.
    """
    if env_type not in ("gym", "gymnasium", "dm"):
        raise ValueError(f"env_type must be 'gym', 'gymnasium' or 'dm', not {env_type!r}.")
    return (make_dm if env_type == "dm" else make_gymnasium)(task_id, **options)


def make_gymnasium(task_id: str, **options: Any) -> GymnasiumEnvPool:
    """`make` a pool whose steps return (observations, rewards, terminated, truncated, info).

    With `legacy_api=True` they return (observations, rewards, done, info), as in EnvPool 0.8.
    """
    settings = PoolSettings(task_id, options)
    return (LegacyEnvPool if settings.legacy_api else GymnasiumEnvPool)(settings)


make_gym = make_gymnasium


def make_dm(task_id: str, **options: Any) -> EnvPool:
    """`make` a pool whose steps return one batched `dm_env.TimeStep`."""
    require("dm_env", "dm-control")
    from vecenv.envpool.dm_pool import DMEnvPool

    settings = PoolSettings(task_id, options)
    if settings.legacy_api:
        raise ValueError("legacy_api=True is for make_gym: a TimeStep has only one form.")
    return DMEnvPool(settings)


def make_spec(task_id: str, **options: Any) -> EnvSpec:
    """The configuration and spaces that `make` would give. Builds one env, in this process."""
    settings = PoolSettings(task_id, options)
    with contextlib.closing(settings.env_fn(0)()) as env:
        return EnvSpec(settings, env.observation_space, env.action_space)
