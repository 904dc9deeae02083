"""A fast, exact and fault-tolerant vector environment for reinforcement learning."""

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from gymnasium.vector import (
        AutoresetMode,
        SyncVectorEnv,
        VectorActionWrapper,
        VectorEnv,
        VectorObservationWrapper,
        VectorRewardWrapper,
        VectorWrapper,
        utils,
    )

    from vecenv import wrappers
    from vecenv.collector.collector import Collector
    from vecenv.errors import SlotOwnershipError, StepTimeout, VecEnvError, WorkerCrashed
    from vecenv.evaluation import evaluate
    from vecenv.fronts.stack import load_state_dict, state_dict
    from vecenv.monitor.stalls import StallWarning
    from vecenv.pool import Pool
    from vecenv.registration import make_vec
    from vecenv.tools.checking import check
    from vecenv.tools.tuning import tune
    from vecenv.vector import AsyncVectorEnv

__version__ = "0.1.0"

__all__ = [
    "AsyncVectorEnv",
    "AutoresetMode",
    "Collector",
    "Pool",
    "SlotOwnershipError",
    "StallWarning",
    "StepTimeout",
    "SyncVectorEnv",
    "VecEnvError",
    "VectorActionWrapper",
    "VectorEnv",
    "VectorObservationWrapper",
    "VectorRewardWrapper",
    "VectorWrapper",
    "WorkerCrashed",
    "check",
    "evaluate",
    "load_state_dict",
    "make_vec",
    "state_dict",
    "tune",
    "utils",
    "wrappers",
]

_HOMES = {
    "AsyncVectorEnv": "vecenv.vector",
    "Collector": "vecenv.collector.collector",
    "Pool": "vecenv.pool",
    "SlotOwnershipError": "vecenv.errors",
    "StallWarning": "vecenv.monitor.stalls",
    "StepTimeout": "vecenv.errors",
    "VecEnvError": "vecenv.errors",
    "WorkerCrashed": "vecenv.errors",
    "check": "vecenv.tools.checking",
    "evaluate": "vecenv.evaluation",
    "load_state_dict": "vecenv.fronts.stack",
    "make_vec": "vecenv.registration",
    "state_dict": "vecenv.fronts.stack",
    "tune": "vecenv.tools.tuning",
}


# Names load on first use. A worker imports this package before it has set its thread counts and
# GPU, and NumPy reads those when it is imported.
def __getattr__(name: str) -> _typing.Any:
    if name not in __all__:
        raise AttributeError(f"module 'vecenv' has no attribute {name!r}")
    if name == "wrappers":
        return _importlib.import_module("vecenv.wrappers")
    value = getattr(_importlib.import_module(_HOMES.get(name, "gymnasium.vector")), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return __all__
