"""The libraries' thread pools, which all the envs in a worker share."""

import ctypes
import os
import sys


def limit_threads(threads: int) -> None:
    """Limit every library that is loaded. Later ones read the variables that `launch` sets."""
    import threadpoolctl  # Its search takes milliseconds, and a worker seldom needs it.

    threadpoolctl.threadpool_limits(threads)
    _limit_torch_and_opencv(threads)


def restore_limit(threads: int) -> None:
    """Limit the threads again after building envs, which may have loaded other libraries."""
    variables = {os.environ.get(f"{name}_NUM_THREADS") for name in ("OMP", "OPENBLAS", "MKL")}
    if variables == {str(threads)}:
        _limit_torch_and_opencv(threads)
    else:
        limit_threads(threads)


def _limit_torch_and_opencv(threads: int) -> None:
    if limit := getattr(sys.modules.get("torch"), "set_num_threads", None):
        limit(threads)
    if limit := getattr(sys.modules.get("cv2"), "setNumThreads", None):
        # With 1, OpenCV waits for its pool to end, which in a fork never happens. With 0 it runs
        # everything in the calling thread too, and leaves the pool alone.
        limit(0 if threads == 1 else threads)


def use_thread_pools(threads: int) -> None:
    """Give GNU OpenMP and OpenCV some parallel work. In a fork, a pool that was started hangs."""
    import numpy as np
    import threadpoolctl

    for found in threadpoolctl.ThreadpoolController().select(prefix="libgomp").lib_controllers:
        found.dynlib.GOMP_parallel(ctypes.CDLL(None).getpid, None, threads, 0)
    if cv2 := sys.modules.get("cv2"):
        cv2.resize(np.zeros((512, 512), np.uint8), (1024, 1024))
