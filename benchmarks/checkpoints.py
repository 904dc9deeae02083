"""How long 64 envs take to save and to load, and how large the checkpoint is.

python benchmarks/checkpoints.py
"""

import statistics
import time

import vecenv


def timed(function, *arguments):
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        result = function(*arguments)
        seconds.append(time.perf_counter() - start)
    return result, f"{statistics.median(seconds):.2f} s (the first time, {seconds[0]:.2f} s)"


for name in ("Ant-v5", "ale_py:ALE/Breakout-v5"):
    with vecenv.make_vec(name, 64, "async") as envs:
        envs.action_space.seed(0)
        envs.reset(seed=0)
        for _ in range(50):
            envs.step(envs.action_space.sample())
        state, saving = timed(envs.state_dict)
    with vecenv.make_vec(name, 64, "async") as envs:
        _, loading = timed(envs.load_state_dict, state)
    print(f"64 {name}: save {saving}, load {loading}, {len(state['data']) / 1e6:.2f} MB")
