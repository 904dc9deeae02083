"""The thread pools, which all the envs in a worker share."""

import sys


def limit_threads(threads: int) -> None:
    """Limit the libraries that are loaded. Later ones read the variables that `launch` set."""
    import threadpoolctl

    threadpoolctl.threadpool_limits(threads)
    for module, setter in (("torch", "set_num_threads"), ("cv2", "setNumThreads")):
        if limit := getattr(sys.modules.get(module), setter, None):
            limit(threads)
