"""What it costs to put one env's state into 64 HalfCheetahs, in steps of that batch.

python benchmarks/branching.py [--num-workers N] [--cpu]

With --cpu it counts the CPU time of all the processes, which a busy machine disturbs less.
"""

import argparse
import statistics
import time

import psutil

import vecenv

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--env", default="HalfCheetah-v5")
parser.add_argument("--num-envs", type=int, default=64)
parser.add_argument("--num-workers", type=int)
parser.add_argument("--rounds", type=int, default=50)
parser.add_argument("--cpu", action="store_true", help="count CPU time, and not the wall clock")
args = parser.parse_args()


def clock():
    if not args.cpu:
        return time.perf_counter()
    return time.process_time() + sum(sum(each.cpu_times()[:2]) for each in workers)


def timed(function, *arguments):
    start = clock()
    result = function(*arguments)
    return result, clock() - start


def roll_out(envs, steps):
    for _ in range(steps):
        envs.step(actions)


with vecenv.make_vec(args.env, args.num_envs, num_workers=args.num_workers) as envs:
    workers = [psutil.Process(worker.pid) for worker in envs.workers]
    envs.action_space.seed(0)
    envs.reset(seed=0)
    actions = envs.action_space.sample()
    roll_out(envs, 20)
    rounds = []
    for _ in range(args.rounds):
        _, plain = timed(roll_out, envs, 10)
        state, getting = timed(envs.get_state, 0)
        _, setting = timed(envs.set_state, state)
        _, after = timed(roll_out, envs, 10)
        _, again = timed(envs.set_state, state)
        rounds.append((plain / 10, getting, setting, again, after - plain))

# A worker's CPU time comes in ticks, so only its mean is of use.
average = statistics.mean if args.cpu else statistics.median
step, *others = (average(column) for column in zip(*rounds, strict=True))
print(f"A step of {args.num_envs} {args.env}: {step * 1e3:.2f} ms")
names = "get_state", "set_state", "set_state, with that state again", "added to the next ten steps"
for name, seconds in zip(names, others, strict=True):
    print(f"{name}: {seconds * 1e3:.2f} ms, or {seconds / step:.1f} steps")
