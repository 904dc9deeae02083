"""Lists the public surface. Run it at a release, and add its output to `surface.json`."""

import contextlib
import importlib
import inspect
import io
import json
import re

import vecenv
from vecenv.cli import main

MODULES = ("vecenv", "vecenv.envpool", "vecenv.envs", "vecenv.ray", "vecenv.sb3", "vecenv.wrappers")
COMMANDS = ("bench", "tune", "check", "replay")


def parameters(function):
    """Each as "name kind =default". There are none for what is not a function of ours."""
    if not (inspect.isfunction(function) and function.__module__.startswith("vecenv")):
        return []
    return [
        f"{p.name} {p.kind.name}" + ("" if p.default is p.empty else f" ={p.default!r:.40}")
        for p in inspect.signature(function).parameters.values()
    ]


def members(prefix, value):
    yield prefix, parameters(value)
    if inspect.isclass(value) and value.__module__.startswith("vecenv"):
        own = [cls for cls in value.__mro__ if cls.__module__.startswith("vecenv")]
        for name in sorted({name for cls in own for name in vars(cls)}):
            if not name.startswith("_") or name in ("__init__", "__enter__", "__len__"):
                yield f"{prefix}.{name}", parameters(getattr(value, name))


def results():
    """The objects that public functions return."""
    make = "CartPole-v1"
    with vecenv.make_vec(make, num_workers=1) as envs:
        stats = envs.stats()
        found = {"AsyncVectorEnv()": envs, "stats()": stats, "stats().workers": stats.workers[0]}
        found["workers"] = envs.workers[0]
    with vecenv.Pool(envs.env_fns, num_workers=0) as pool:
        found["Pool()"] = pool
    with vecenv.envpool.make_gymnasium(make, num_workers=0) as pool:
        found |= {"envpool.make()": pool, "envpool.make().spec": pool.spec}
    for label, value in found.items():
        names = getattr(value, "_fields", None) or vars(value)
        yield from ((f"{label}.{name}", []) for name in names if not name.startswith("_"))


def flags(command):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([command, "--help"])
    return sorted(set(re.findall(r"--[a-z-]+", text.getvalue())))


def surface():
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            found.update(members(f"{module.__name__}.{name}", getattr(module, name)))
    found.update(results())
    found.update({f"{command} {flag}": [] for command in COMMANDS for flag in flags(command)})
    return found


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(each)}" for name, each in surface().items())
    print("{\n" + ",\n".join(lines) + "\n}")
