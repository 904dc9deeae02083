"""EnvPool's options and info keys for each Gym MuJoCo robot, where Gymnasium can honour them."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Robot:
    """What EnvPool has for one robot."""

    oldest: int
    """The one version below 4 that EnvPool has."""
    xml_file: str
    frame_skip: int
    reward_threshold: float | None
    info_keys: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    """The options and their defaults. `x_min` and `x_max` are Gymnasium's `x_range`."""
    v5_options: dict[str, Any] = field(default_factory=dict)
    """The options that only Gymnasium's v5 can change, as with `xml_file` and `frame_skip`."""
    renamed: dict[str, str] = field(default_factory=dict)
    """Gymnasium's names, where they differ."""


def _moving(ctrl_cost: float, noise: float) -> dict[str, Any]:
    return {
        "ctrl_cost_weight": ctrl_cost,
        "reset_noise_scale": noise,
        "exclude_current_positions_from_observation": True,
    }


def _healthy(reward: float) -> dict[str, Any]:
    return {"healthy_reward": reward, "terminate_when_unhealthy": True}


def _range(name: str, low: float, high: float) -> dict[str, Any]:
    return {f"{name}_min": low, f"{name}_max": high}


_FORWARD = {"forward_reward_weight": 1.0}
_IMPACT = {"contact_cost_weight": 5e-7, "contact_cost_max": 10.0}
_ARM_NAMES = {
    "ctrl_cost_weight": "reward_control_weight",
    "dist_cost_weight": "reward_dist_weight",
    "near_cost_weight": "reward_near_weight",
}
_ON_A_LINE = "x_position x_velocity"
_ON_A_PLANE = "x_position y_position distance_from_origin x_velocity y_velocity"

ROBOTS = {
    "Ant": Robot(
        oldest=3,
        xml_file="ant.xml",
        frame_skip=5,
        reward_threshold=6000.0,
        info_keys=f"reward_forward reward_ctrl reward_contact reward_survive {_ON_A_PLANE}",
        options={"contact_cost_weight": 5e-4}
        | _moving(0.5, 0.1)
        | _healthy(1.0)
        | _range("healthy_z", 0.2, 1.0)
        | _range("contact_force", -1.0, 1.0),
        v5_options=_FORWARD,
    ),
    "HalfCheetah": Robot(
        oldest=3,
        xml_file="half_cheetah.xml",
        frame_skip=5,
        reward_threshold=4800.0,
        info_keys=f"reward_run reward_ctrl {_ON_A_LINE}",
        options=_FORWARD | _moving(0.1, 0.1),
    ),
    "Hopper": Robot(
        oldest=3,
        xml_file="hopper.xml",
        frame_skip=4,
        reward_threshold=6000.0,
        info_keys=_ON_A_LINE,
        options={"healthy_z_min": 0.7}
        | _FORWARD
        | _moving(1e-3, 5e-3)
        | _healthy(1.0)
        | _range("healthy_state", -100.0, 100.0)
        | _range("healthy_angle", -0.2, 0.2),
    ),
    "Humanoid": Robot(
        oldest=3,
        xml_file="humanoid.xml",
        frame_skip=5,
        reward_threshold=None,
        info_keys=f"reward_linvel reward_quadctrl reward_alive reward_impact {_ON_A_PLANE}",
        options={"forward_reward_weight": 1.25}
        | _moving(0.1, 0.01)
        | _healthy(5.0)
        | _range("healthy_z", 1.0, 2.0),
        v5_options=_IMPACT,
    ),
    "HumanoidStandup": Robot(
        oldest=2,
        xml_file="humanoidstandup.xml",
        frame_skip=5,
        reward_threshold=None,
        info_keys="reward_linup reward_quadctrl reward_alive reward_impact",
        v5_options=_moving(0.1, 0.01) | _IMPACT,
        renamed={
            "contact_cost_weight": "impact_cost_weight",
            "contact_cost_range": "impact_cost_range",
        },
    ),
    "InvertedDoublePendulum": Robot(
        oldest=2,
        xml_file="inverted_double_pendulum.xml",
        frame_skip=5,
        reward_threshold=9100.0,
        v5_options={"healthy_reward": 10.0, "reset_noise_scale": 0.1},
    ),
    "InvertedPendulum": Robot(
        oldest=2,
        xml_file="inverted_pendulum.xml",
        frame_skip=2,
        reward_threshold=950.0,
        v5_options={"reset_noise_scale": 0.01},
    ),
    "Pusher": Robot(
        oldest=2,
        xml_file="pusher.xml",
        frame_skip=5,
        reward_threshold=0.0,
        info_keys="reward_dist reward_ctrl reward_near",
        v5_options={"ctrl_cost_weight": 0.1, "dist_cost_weight": 1.0, "near_cost_weight": 0.5},
        renamed=_ARM_NAMES,
    ),
    "Reacher": Robot(
        oldest=2,
        xml_file="reacher.xml",
        frame_skip=2,
        reward_threshold=-3.75,
        info_keys="reward_dist reward_ctrl",
        v5_options={"ctrl_cost_weight": 1.0, "dist_cost_weight": 1.0},
        renamed=_ARM_NAMES,
    ),
    "Swimmer": Robot(
        oldest=3,
        xml_file="swimmer.xml",
        frame_skip=4,
        reward_threshold=360.0,
        info_keys=f"reward_fwd reward_ctrl {_ON_A_PLANE}",
        options=_FORWARD | _moving(1e-4, 0.1),
    ),
    "Walker2d": Robot(
        oldest=3,
        xml_file="walker2d.xml",
        frame_skip=4,
        reward_threshold=None,
        info_keys=_ON_A_LINE,
        options=_FORWARD
        | _moving(1e-3, 5e-3)
        | _healthy(1.0)
        | _range("healthy_z", 0.8, 2.0)
        | _range("healthy_angle", -1.0, 1.0),
    ),
}
