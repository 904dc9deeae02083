"""Opens the backend that runs envs on this machine."""

from collections.abc import Callable, Sequence

from vecenv.engine import launch, origin
from vecenv.engine.dispatcher import Dispatcher
from vecenv.engine.in_process import InProcess
from vecenv.engine.ledger import Ledger
from vecenv.engine.options import Options
from vecenv.engine.placement import Site
from vecenv.engine.processes import Processes
from vecenv.engine.protocol import Backend, EngineConfig
from vecenv.engine.remedies import StartOnePerEnv
from vecenv.engine.trial import Trial
from vecenv.isolation.randomness import Randomness


def open_backend(env_fns: Sequence[Callable], config: EngineConfig, ledger: Ledger) -> Backend:
    """The backend for these envs: in this process, or in workers that begin on trial."""
    if config.options.num_workers == 0:
        return Dispatcher(InProcess(env_fns, config), config, ledger)
    config = config._replace(randomness=Randomness.of_the_script(env_fns))
    return Trial(_Launcher(env_fns, config.options), len(env_fns), config, ledger)


class _Launcher:
    """The `trial.Launcher` for workers on this machine."""

    def __init__(self, env_fns: Sequence[Callable], options: Options) -> None:
        self._env_fns, self._options = env_fns, options
        self._surroundings = launch.Surroundings.now()
        self._origin = origin.choose(env_fns, options)

    def open(self, config: EngineConfig, ledger: Ledger) -> Dispatcher:
        options, remedies = config.options, config.remedies
        site = Site(range(len(self._env_fns)))
        group = Processes(site, options, self._origin, self._surroundings)
        shared = len(group.links) < len(site.envs) and not config.hosted
        remedies.one_per_env &= shared
        remedies.fresh &= self._origin.method == "fork"
        if self._origin.method == "fork":
            sign = origin.prepare_forks(self._origin, options, shared, remedies.one_per_env)
            if sign:
                raise StartOnePerEnv(f"a factory {sign}")
        return Dispatcher(group, config, ledger)

    def shortage(self, workers: int) -> str | None:
        return launch.shortage(workers)

    def stop_forking(self, reason: str, script_is_unchanged: bool) -> None:
        env_fns = self._env_fns if script_is_unchanged else None
        self._origin = origin.fresh_instead(self._origin, reason, env_fns, self._options)

    def close(self) -> None:
        self._origin.close()
