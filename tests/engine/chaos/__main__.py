import json
import logging
import sys
import warnings

import vecenv
from tests.engine.chaos.drivers import DRIVERS
from tests.engine.chaos.envs import shorten_pauses
from tests.engine.chaos.faults import KINDS, Saboteur


def main(front, mode, context, faults, seed, *kinds):
    logging.getLogger("vecenv").addHandler(logging.NullHandler())
    warnings.simplefilter("ignore", vecenv.StallWarning)
    shorten_pauses()
    context = None if context == "default" else context
    saboteur = Saboteur(kinds or KINDS, int(faults), int(seed), slow_restarts=context == "spawn")
    print(json.dumps(DRIVERS[front](saboteur, mode, context, int(seed)).run()))


if __name__ == "__main__":
    main(*sys.argv[1:])
