"""Settings that libraries keep for a whole process. A worker gets each as it imports its owner."""

import contextlib
import functools
import pickle
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from vecenv.errors import VecEnvError
from vecenv.introspection import package_of

Pack = Callable[[object], bytes | str]
"""Gives a value's pickle, or as a string the reason why it has none."""

BOUND_MODULES = {"gin.config"}
"""Modules whose decorators make functions that need the real module's globals, not a copy."""


class Named(NamedTuple):
    """A setting that code reads by its name. `Pack` pickles only the value."""

    name: str
    value: object


class Library(NamedTuple):
    """How to copy one library's settings. Both functions are given the library's module."""

    read: Callable[[Any, Pack], Any]
    """Returns the settings as plain data, or something false if there are none."""
    apply: Callable[[Any, Any], None]
    private: bool = False
    """Whether its settings are the user's configuration, which may hold secrets."""


def read(pack: Pack, wanted: Callable[[str], bool]) -> dict[str, Any]:
    """The settings of each imported library that is `wanted`, by the name of its package."""
    settings = {}
    for name, library in LIBRARIES.items():
        if name in sys.modules and (not library.private or wanted(package_of(name))):
            # Its version may lack what is read, or another thread may be importing it.
            with contextlib.suppress(AttributeError):
                if found := library.read(sys.modules[name], pack):
                    settings[name] = found
    return settings


def _load(name: str, pickled: bytes | str) -> Any:
    if isinstance(pickled, str):
        raise VecEnvError(f"{name} cannot be sent to the envs ({pickled}).")
    return pickle.loads(pickled)


def _read_numpy(numpy: ModuleType, pack: Pack) -> object:
    printing = {k: v for k, v in numpy.get_printoptions().items() if not callable(v)}
    return numpy.geterr(), pack((numpy.geterrcall(), printing))


def _apply_numpy(numpy: ModuleType, settings: Any) -> None:
    numpy.seterr(**settings[0])
    call, printing = _load("NumPy's error callback", settings[1])
    numpy.seterrcall(call)
    numpy.set_printoptions(**printing)


def _read_torch(torch: ModuleType, _: Pack) -> object:
    return (
        str(torch.get_default_dtype()).removeprefix("torch."),
        torch.is_grad_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )


def _apply_torch(torch: ModuleType, settings: Any) -> None:
    dtype, gradients, deterministic, warn_only = settings
    torch.set_default_dtype(getattr(torch, dtype))
    torch.set_grad_enabled(gradients)
    if deterministic:  # The call imports much of torch's compiler.
        torch.use_deterministic_algorithms(True, warn_only=warn_only)


def _read_decimal(decimal: ModuleType, _: Pack) -> object:
    return decimal.getcontext().prec, decimal.getcontext().rounding


def _apply_decimal(decimal: ModuleType, settings: Any) -> None:
    decimal.getcontext().prec, decimal.getcontext().rounding = settings


def _read_flags(flags: Any, pack: Pack) -> object:
    if not flags.FLAGS.is_parsed():
        return None
    by_module = flags.FLAGS.flags_by_module_dict()
    theirs = {flag.name for name in by_module if name[:5] == "absl." for flag in by_module[name]}
    chosen = (flags.FLAGS[name] for name in flags.FLAGS)
    ours = (flag for flag in chosen if flag.name not in theirs)
    return {flag.name: (flag.present, pack(Named(flag.name, flag.value))) for flag in ours}


def _apply_flags(flags: Any, settings: Any) -> None:
    """Define each flag as already given. absl then keeps it when a module defines it again."""

    class Given(flags.Flag):
        @functools.cached_property
        def value(self) -> Any:
            return _load(f"The flag --{self.name}", settings[self.name][1])

    for name, (present, _) in settings.items():
        flag: Any = Given(flags.ArgumentParser(), None, name, None, "", allow_override=True)
        vars(flag).pop("value", None)
        flag.present, flag.using_default_value = present, False
        flags.FLAGS[name] = flag
    flags.FLAGS.mark_as_parsed()


def _read_gin(gin: ModuleType, pack: Pack) -> object:
    return gin.config._CONFIG and pack((gin.config._CONFIG, gin.config._CONSTANTS._selector_map))


def _apply_gin(gin: ModuleType, settings: Any) -> None:
    bindings, constants = _load("gin's configuration", settings)
    gin.config._CONFIG.update(bindings)
    for name, value in constants.items():
        if name not in gin.config._CONSTANTS:
            gin.constant(name, value)


def _read_resolvers(omegaconf: ModuleType, pack: Pack) -> object:
    resolvers = omegaconf.basecontainer.BaseContainer._resolvers
    return {name: pack(each) for name, each in resolvers.items() if not name.startswith("oc.")}


def _apply_resolvers(omegaconf: ModuleType, settings: Any) -> None:
    def resolve(name: str, *arguments: object) -> Any:
        return _load(f"The resolver {name}", settings[name])(*arguments)

    resolvers = omegaconf.basecontainer.BaseContainer._resolvers
    resolvers.update({name: functools.partial(resolve, name) for name in settings})


def _read_hydra(module: ModuleType, pack: Pack) -> object:
    return module.HydraConfig.initialized() and pack(module.HydraConfig.instance().cfg)


def _apply_hydra(module: ModuleType, settings: Any) -> None:
    module.HydraConfig.instance().cfg = _load("Hydra's configuration", settings)


LIBRARIES = {
    "numpy": Library(_read_numpy, _apply_numpy),
    "torch": Library(_read_torch, _apply_torch),
    "jax": Library(
        lambda jax, _: jax.config.jax_enable_x64,
        lambda jax, wide: jax.config.update("jax_enable_x64", wide),
    ),
    "decimal": Library(_read_decimal, _apply_decimal),
    "sys": Library(lambda *_: sys.getrecursionlimit(), lambda _, n: sys.setrecursionlimit(n)),
    "absl.flags": Library(_read_flags, _apply_flags, private=True),
    "gin": Library(_read_gin, _apply_gin, private=True),
    "omegaconf": Library(_read_resolvers, _apply_resolvers, private=True),
    "hydra.core.hydra_config": Library(_read_hydra, _apply_hydra, private=True),
}
