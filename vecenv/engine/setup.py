"""Sets workers up: the BUILD command, the shared arrays, and the ATTACH command, in that order."""

from gymnasium import Space
from gymnasium.vector import AutoresetMode

from vecenv.engine.in_process import InProcess
from vecenv.engine.ledger import Ledger
from vecenv.engine.link import Command, Link
from vecenv.engine.orders import share_of
from vecenv.engine.processes import Processes
from vecenv.engine.protocol import EngineConfig
from vecenv.shm import channel as ch
from vecenv.shm.buffers import Buffers, Plan
from vecenv.shm.messages import Attach, Build
from vecenv.shm.results import ResultReader
from vecenv.shm.segment import free_bytes, no_room
from vecenv.system.signals import deferred_interrupts

Group = Processes | InProcess
"""The workers of one engine on one machine."""

# Below this size, copying a batch of observations is cheaper than lending it.
_LEND_FROM_BYTES = 128 << 10
_SPARE_BANKS = 3  # The caller's current and previous batch, and the one being written.


def build_command(
    group: Group, link: Link, config: EngineConfig, ledger: Ledger, pause: float = 0.0
) -> Command:
    """The command that has a worker build its envs, after `pause` seconds."""
    options = config.options
    job = Build(
        group.recipe._replace(factories=share_of(group.recipe.factories, link.envs)),
        config.observation_mode == "different",
        link.restarts,
        options.restart_limit,
        pause,
        share_of(ledger.seeds, link.envs),
        share_of(ledger.settings, link.envs),
        None if options.record_dir is None else str(options.record_dir),
        group.log_dir,
        config.hosted,
        options.fast,
        options.checkpoints,
        config.randomness,
        config.remedies.one_per_env,
        len(group.site.envs),
        group.rollout_file(link).path if config.rollouts and isinstance(group, Processes) else None,
    )
    return Command(ch.BUILD, message=job)


def allocate(
    group: Group,
    config: EngineConfig,
    num_envs: int,
    spaces: tuple[Space, Space],
    mode: AutoresetMode,
) -> Buffers:
    """Make the arrays for envs with these observation and action spaces.

    On a Ray node they have rows for the other nodes' envs too, which take no memory.
    """
    plan = Plan(num_envs, len(group.links), *spaces, mode, config.options.restart_limit > 0)
    buffers = Buffers(plan)
    free = free_bytes() if isinstance(group, Processes) else float("inf")
    if (needed := buffers.layout.size * len(group.site.envs) // num_envs) > free:
        raise no_room(needed)
    if config.copy and config.batch_size is None and buffers.bank_bytes >= _LEND_FROM_BYTES:
        roomier = Buffers(plan._replace(spare_banks=_SPARE_BANKS))
        if roomier.layout.size < min(free / 4, 2 << 30):  # Simulators need shared memory too.
            buffers = roomier
    with deferred_interrupts():
        dense = group.new_segment(buffers.layout.size)
        buffers.attach(dense, group.new_segment(buffers.sparse_layout.size))
    return buffers


def attach_command(link: Link, reader: ResultReader) -> Command:
    """The command that has a worker map the arrays that `reader` reads."""
    buffers = reader.buffers
    dense, sparse = (segment.name or segment for segment in (buffers.dense, buffers.sparse))
    last_good = share_of(reader.overflow.observations, link.envs)
    return Command(ch.ATTACH, message=Attach(buffers.plan, dense, sparse, last_good))
