"""The thread pools, which all the envs in a worker share."""

import os
import sys


def limit_threads(threads: int, fresh: bool = False) -> None:
    """Limit the libraries that are loaded. Later ones read the variables that `launch` set.

    In a `fresh` interpreter all did, which spares a slow search, unless an env has changed them.
    """
    variables = (os.environ.get(f"{name}_NUM_THREADS") for name in ("OMP", "OPENBLAS", "MKL"))
    if not fresh or set(variables) != {str(threads)}:
        import threadpoolctl

        threadpoolctl.threadpool_limits(threads)
    for module, setter in (("torch", "set_num_threads"), ("cv2", "setNumThreads")):
        if limit := getattr(sys.modules.get(module), setter, None):
            limit(threads)
