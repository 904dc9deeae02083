"""State that all the envs in a worker share: thread pools and global generators."""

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


def seed_global_generators(seed: int | None) -> None:
    random.seed(seed)
    np.random.seed(None if seed is None else seed % 2**32)
    if manual_seed := getattr(sys.modules.get("torch"), "manual_seed", None):
        manual_seed(random.SystemRandom().getrandbits(63) if seed is None else seed % 2**63)
