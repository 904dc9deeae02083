"""Atari: `Breakout-v5` and the rest.

Like EnvPool, vecenv keeps the top 210 rows of the few games with taller screens.
`zero_discount_on_life_loss` warns outside `make_dm`, since nothing else has discounts.
"""

import functools
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from vecenv.envpool.tasks.task import Task, camel_case, keyword_defaults
from vecenv.envs.atari import AtariEnv

_GAMES = """
    adventure air_raid alien amidar assault asterix asteroids atlantis atlantis2 backgammon
    bank_heist basic_math battle_zone beam_rider berzerk blackjack bowling boxing breakout carnival
    casino centipede chopper_command crazy_climber crossbow darkchambers defender demon_attack
    donkey_kong double_dunk earthworld elevator_action enduro entombed et fishing_derby
    flag_capture freeway frogger frostbite galaxian gopher gravitar hangman haunted_house hero
    human_cannonball ice_hockey jamesbond journey_escape kaboom kangaroo keystone_kapers king_kong
    klax koolaid krull kung_fu_master laser_gates lost_luggage mario_bros miniature_golf
    montezuma_revenge mr_do ms_pacman name_this_game othello pacman phoenix pitfall pitfall2 pong
    pooyan private_eye qbert riverraid road_runner robotank seaquest sir_lancelot skiing solaris
    space_invaders space_war star_gunner superman surround tennis tetris tic_tac_toe_3d time_pilot
    trondead turmoil tutankham up_n_down venture video_checkers video_chess video_cube
    video_pinball wizard_of_wor word_zapper yars_revenge zaxxon
"""
IDS = {f"{camel_case(game)}-v5": game for game in _GAMES.split()}


class AtariTask(Task):
    def __init__(self, task_id: str, options: dict[str, Any]) -> None:
        defaults = keyword_defaults(AtariEnv)
        defaults |= {"task": IDS[task_id], "zero_discount_on_life_loss": False}
        super().__init__(task_id, defaults, options)
        self.counts_steps, self.reset_options = True, {"new_game": True}
        self.info_spec = {
            "lives": (np.int32, ()),
            "reward": (np.float32, ()),
            "terminated": (np.int32, ()),
            "ram": (np.uint8, (128,)),
        }

    def env_fn(self, index: int, **render: Any) -> Callable[[], gym.Env]:
        options = dict(self.options)
        del options["zero_discount_on_life_loss"]
        return functools.partial(AtariEnv, options.pop("task"), **options, **render, _copy=False)
