"""State that all the envs in a worker share: thread pools, global generators, MuJoCo's clock."""

from __future__ import annotations

import contextlib
import ctypes
import random
import sys

import numpy as np


def limit_threads(threads: int) -> None:
    """Limit the libraries that are loaded. Later ones read the variables that `launch` set."""
    import threadpoolctl

    threadpoolctl.threadpool_limits(threads)
    for module, setter in (("torch", "set_num_threads"), ("cv2", "setNumThreads")):
        if limit := getattr(sys.modules.get(module), setter, None):
            limit(threads)


def stop_mujoco_timers() -> None:
    """Take away the clock by which MuJoCo times its own stages, unless it is the user's.

    Only its Python bindings install one, with an `MjData`, and reading it is up to a quarter of the
    physics. `set_mjcb_time(None)` may put the default back, so the C API's variable is cleared.
    """
    mujoco = sys.modules.get("mujoco")
    with contextlib.suppress(AttributeError, OSError, ValueError):  # Another build: just slower.
        if mujoco and mujoco.get_mjcb_time() is None:
            bindings = ctypes.CDLL(mujoco._functions.__file__)
            ctypes.c_void_p.in_dll(bindings, "mjcb_time").value = None


def seed_global_generators(seed: int | None) -> None:
    random.seed(seed)
    np.random.seed(None if seed is None else seed % 2**32)
    if manual_seed := getattr(sys.modules.get("torch"), "manual_seed", None):
        manual_seed(random.SystemRandom().getrandbits(63) if seed is None else seed % 2**63)
