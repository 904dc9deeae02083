"""How close does the pick of `vecenv.tune` come to the best of an exhaustive search?

    python benchmarks/tune_vs_exhaustive.py cheap heavy waiting

`tune` gets its usual 30 seconds. Then every config of a full grid is timed, and the best of them
take turns with the pick, in fresh processes, so that luck in the grid does not count.
"""

import argparse
import functools
import itertools
import json
import statistics
import time
import warnings

import gymnasium as gym

import vecenv
from vecenv.tools.bench import machine, measure
from vecenv.tools.tuning import Config
from vecenv.tools.tuning.trials import running


class Waiting(gym.Wrapper):
    """Waits 5 ms in each step, as for a simulator behind a socket."""

    def step(self, action):
        time.sleep(0.005)
        return self.env.step(action)


ENVS = {
    "cheap": lambda: gym.make("CartPole-v1"),
    "heavy": lambda: gym.make("Humanoid-v5"),
    "waiting": lambda: Waiting(gym.make("CartPole-v1")),
}


def grid(num_envs, cores):
    """No workers, every count up to the cores, and doublings beyond; each with each batch size."""
    beyond = (min(cores << doubling, num_envs) for doubling in range(1, num_envs.bit_length() + 1))
    counts = sorted({*range(1, min(cores, num_envs) + 1), *beyond})
    batches = dict.fromkeys([None, *(num_envs * quarters // 4 or None for quarters in (1, 2, 3))])
    yield Config(num_envs, 0)
    for workers, batch in itertools.product(counts, batches):
        for affinity in ("auto", None) if 1 < workers <= cores else ("auto",):
            yield Config(num_envs, workers, affinity, batch)


def compare(env_fn, configs, pick, rounds, seconds):
    speeds = {}
    for config in configs:
        with running(env_fn, config) as run:
            run(seconds / 2)
            speeds[config] = statistics.median(run(seconds) for _ in range(3))
    best = sorted(speeds, key=speeds.get, reverse=True)[:3]
    lineup = {c.code(): functools.partial(running, env_fn, c) for c in [pick, *best]}
    rates = {code: statistics.median(own) for code, own in measure(lineup, rounds, seconds).items()}
    return {
        "grid": {config.code(): round(speed) for config, speed in speeds.items()},
        "final": {code: round(rate) for code, rate in rates.items()},
        "pick": pick.code(),
        "share_of_best": round(rates[pick.code()] / max(rates.values()), 3),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("envs", nargs="+", choices=ENVS)
    parser.add_argument("--num-envs", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=9, help="of the last comparison")
    parser.add_argument("--seconds", type=float, default=0.15, help="of a round")
    args = parser.parse_args()
    warnings.simplefilter("ignore", vecenv.StallWarning)
    print(json.dumps(machine()))
    configs = list(grid(args.num_envs, machine()["cores"]))
    for name in args.envs:
        start = time.monotonic()
        tuning = vecenv.tune(ENVS[name], args.num_envs)
        print(f"{name}: tuned in {time.monotonic() - start:.1f} s\n{tuning}", flush=True)
        result = compare(ENVS[name], configs, tuning.pick, args.rounds, args.seconds)
        print(json.dumps(result, indent=1), flush=True)


if __name__ == "__main__":
    main()
