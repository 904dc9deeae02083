"""The envs and wrappers that have a batched form, with the digests of the code that it matches.

To add one:

- Write its `Layer` in `wrappers/` or `cores/`. For a wrapper that changes one value, subclass
  `ObservationTransform`, `RewardTransform` or `ActionTransform`.
- List it here with no digest. `vecenv check` then shows the digest to enter. For a new release of
  the real class, compare its code with the layer before adding its digest.
- Add it to the generated stacks in tests/slices/batched/test_generated.py.
"""

from typing import NamedTuple

from vecenv.slices.batched.cores import acrobot, cartpole, classic
from vecenv.slices.batched.cores.atari import Atari
from vecenv.slices.batched.cores.dm_control import DMControl
from vecenv.slices.batched.cores.mujoco import Mujoco
from vecenv.slices.batched.cores.pooled_atari import PooledAtari
from vecenv.slices.batched.layer import Layer
from vecenv.slices.batched.wrappers import atari, episodes, formulas, images, normalize, transforms


class Known(NamedTuple):
    form: type[Layer] | None
    """The batched form, or None if the wrapper's `func` decides it. See `FUNCTIONS`."""
    digests: str
    """The digests of the class's `step` in the releases that were compared, with spaces between."""


_CLASSIC = {
    "CartPoleEnv": Known(cartpole.CartPole, "1d8fb795"),
    "PendulumEnv": Known(classic.Pendulum, "cbb6ee9a"),
    "MountainCarEnv": Known(classic.MountainCar, "def91d18"),
    "Continuous_MountainCarEnv": Known(classic.MountainCarContinuous, "69f2b39a"),
    "AcrobotEnv": Known(acrobot.Acrobot, "1c714bed"),
}
_MUJOCO = {
    "HalfCheetahEnv": Known(Mujoco, "dd9b1b53 cac5b5a8"),
    "HopperEnv": Known(Mujoco, "e4a7a172 b70f9732"),
    "Walker2dEnv": Known(Mujoco, "1ba373eb a5d94548"),
    "AntEnv": Known(Mujoco, "e650b294 29c04fd7"),
    "HumanoidEnv": Known(Mujoco, "046d6b92 5b746c5e aa902d66 506c11e4 a760f647"),
    "SwimmerEnv": Known(Mujoco, "33932802 13bb3694"),
    "InvertedPendulumEnv": Known(Mujoco, "0df18376 6cda5143"),
    "InvertedDoublePendulumEnv": Known(Mujoco, "3a62d23f bb08c32a"),
    "ReacherEnv": Known(Mujoco, "9e995da1 cf53cfea"),
    "PusherEnv": Known(Mujoco, "2ec87737"),
}
_ALE = {
    "AtariEnv": Known(Atari, "4b7ebc58"),
}
_OURS = {
    "AtariEnv": Known(PooledAtari, "995abbe1"),
    "DMControlEnv": Known(DMControl, "03cde7f8"),
}
_WRAPPERS = {
    "OrderEnforcing": Known(episodes.OrderEnforcing, "2a5dbd19"),
    "PassiveEnvChecker": Known(episodes.PassiveEnvChecker, "b8986e2b 2c89504b"),
    "TimeLimit": Known(episodes.TimeLimit, "fa432dcd"),
    "RecordEpisodeStatistics": Known(episodes.RecordEpisodeStatistics, "bf7f6d47"),
    "NormalizeObservation": Known(normalize.NormalizeObservation, "463e1843"),
    "NormalizeReward": Known(normalize.NormalizeReward, "35578a07"),
    "FrameStackObservation": Known(images.FrameStackObservation, "ee2db1c5"),
    "MaxAndSkipObservation": Known(atari.MaxAndSkip, "2317d7c1"),
    "AtariPreprocessing": Known(atari.AtariPreprocessing, "06441b39"),
    "TransformAction": Known(formulas.ActionFormula, "e37ec8ad"),
    "TransformObservation": Known(formulas.ObservationFormula, "0cb5ed9d"),
    "TransformReward": Known(formulas.RewardFormula, "114f9d0b"),
    "ClipAction": Known(None, "e37ec8ad"),
    "RescaleAction": Known(None, "e37ec8ad"),
    "ClipReward": Known(None, "114f9d0b"),
    "FlattenObservation": Known(None, "0cb5ed9d"),
    "ResizeObservation": Known(None, "0cb5ed9d"),
    "GrayscaleObservation": Known(None, "0cb5ed9d"),
}
_SB3 = {
    "Monitor": Known(episodes.Monitor, "d74a13c4"),
    "AtariWrapper": Known(episodes.Idle, "9c8e2656"),
    "NoopResetEnv": Known(episodes.Idle, "9c8e2656"),
    "FireResetEnv": Known(episodes.Idle, "9c8e2656"),
    "StickyActionEnv": Known(atari.StickyAction, "a440d544"),
    "MaxAndSkipEnv": Known(atari.MaxAndSkip, "b86a08f0"),
    "EpisodicLifeEnv": Known(atari.EpisodicLife, "6e9b18d3"),
    "WarpFrame": Known(images.WarpFrame, "85a51cc0"),
    "ClipRewardEnv": Known(transforms.SignReward, "468c43ec"),
}
PACKAGES = {
    "gymnasium.envs.classic_control": _CLASSIC,
    "gymnasium.envs.mujoco": _MUJOCO,
    "ale_py": _ALE,
    "vecenv.envs": _OURS,
    "gymnasium": {"Wrapper": Known(episodes.Idle, "9c8e2656")},
    "gymnasium.wrappers": _WRAPPERS,
    "stable_baselines3.common": _SB3,
}
"""The classes by package and name, so that a worker need not import them."""

FUNCTIONS: dict[str, dict[str, type[Layer]]] = {
    "ClipAction": {"4890fe9a": transforms.ClipAction},
    "RescaleAction": {"984dacc4": transforms.RescaleAction},
    "ClipReward": {"b540c15c": transforms.ClipReward},
    "FlattenObservation": {"6bd7b296": transforms.FlattenObservation},
    "ResizeObservation": {
        "88ec0e5f": images.ResizeObservation,
        "b381294d": images.ResizeObservation,
    },
    "GrayscaleObservation": {
        "816edee4": images.GrayscaleObservation,
        "d30b0157": images.GrayscaleWithChannel,
    },
}
"""By digest, the `func` that some of Gymnasium's wrappers give to a `Transform*` base class."""

STATISTICS = "41c34435"
"""The digests of `RunningMeanStd.update`."""
