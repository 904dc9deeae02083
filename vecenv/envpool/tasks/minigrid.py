"""MiniGrid and BabyAI, from the `minigrid` package. A mission is its text as bytes, then zeros."""

import contextlib
import functools
import itertools
from typing import Any

import gymnasium as gym
import numpy as np

from vecenv.envpool.tasks.packaged import Conversion, PackagedTask

# Each with its `max_episode_steps`. The version is v0 unless it is given.
_MINIGRID = """
    Empty-5x5:100 Empty-6x6:144 Empty-8x8:256 Empty-16x16:1024 Empty-Random-5x5:100
    Empty-Random-6x6:144 DoorKey-5x5:250 DoorKey-6x6:360 DoorKey-8x8:640 DoorKey-16x16:2560
    DistShift1:252 DistShift2:252 LavaCrossingS9N1:324 LavaCrossingS9N2:324 LavaCrossingS9N3:324
    LavaCrossingS11N5:484 SimpleCrossingS9N1:324 SimpleCrossingS9N2:324 SimpleCrossingS9N3:324
    SimpleCrossingS11N5:484 LavaGapS5:100 LavaGapS6:144 LavaGapS7:196 Dynamic-Obstacles-5x5:100
    Dynamic-Obstacles-Random-5x5:100 Dynamic-Obstacles-6x6:144 Dynamic-Obstacles-Random-6x6:144
    Dynamic-Obstacles-8x8:256 Dynamic-Obstacles-16x16:1024 Fetch-5x5-N2:125 Fetch-6x6-N2:180
    Fetch-8x8-N3:320 FourRooms:100 GoToDoor-5x5:100 GoToDoor-6x6:144 GoToDoor-8x8:256
    GoToObject-6x6-N2:180 GoToObject-8x8-N2:320 KeyCorridorS3R1:270 KeyCorridorS3R2:270
    KeyCorridorS3R3:270 KeyCorridorS4R3:480 KeyCorridorS5R3:750 KeyCorridorS6R3:1080 LockedRoom:190
    MemoryS17Random:1445 MemoryS13Random:845 MemoryS13:845 MemoryS11:605 MemoryS9:405 MemoryS7:245
    MultiRoom-N2-S4:40 MultiRoom-N4-S5:120 MultiRoom-N6:120 ObstructedMaze-1Dl:288
    ObstructedMaze-1Dlh:288 ObstructedMaze-1Dlhb:288 ObstructedMaze-2Dl:576 ObstructedMaze-2Dlh:576
    ObstructedMaze-2Dlhb:576 ObstructedMaze-1Q:720 ObstructedMaze-2Q:1584 ObstructedMaze-Full:3600
    ObstructedMaze-2Dlhb-v1:576 ObstructedMaze-1Q-v1:720 ObstructedMaze-2Q-v1:1584
    ObstructedMaze-Full-v1:3600 Playground:100 PutNear-6x6-N2:30 PutNear-8x8-N3:40
    RedBlueDoors-6x6:720 RedBlueDoors-8x8:1280 Unlock:288 UnlockPickup:288 BlockedUnlockPickup:576
"""
# Their `max_episode_steps` is 0, which leaves the limit to each episode's mission.
_BABYAI = """
    ActionObjDoor BlockedUnlockPickup BossLevel BossLevelNoUnlock FindObjS5 FindObjS6 FindObjS7 GoTo
    GoToOpen GoToObjMaze GoToObjMazeOpen GoToObjMazeS4 GoToObjMazeS4R2 GoToObjMazeS5 GoToObjMazeS6
    GoToObjMazeS7 GoToDoor GoToLocal GoToLocalS5N2 GoToLocalS6N2 GoToLocalS6N3 GoToLocalS6N4
    GoToLocalS7N4 GoToLocalS7N5 GoToLocalS8N2 GoToLocalS8N3 GoToLocalS8N4 GoToLocalS8N5
    GoToLocalS8N6 GoToLocalS8N7 GoToObj GoToObjS4 GoToObjS6-v1 GoToObjDoor GoToRedBall
    GoToRedBallGrey GoToRedBallNoDists GoToRedBlueBall GoToSeq GoToSeqS5R2 KeyCorridor
    KeyCorridorS3R1 KeyCorridorS3R2 KeyCorridorS3R3 KeyCorridorS4R3 KeyCorridorS5R3 KeyCorridorS6R3
    KeyInBox MiniBossLevel MoveTwoAcrossS5N2 MoveTwoAcrossS8N9 OneRoomS8 OneRoomS12 OneRoomS16
    OneRoomS20 Open OpenDoor OpenDoorColor OpenDoorDebug OpenDoorLoc OpenDoorsOrderN2
    OpenDoorsOrderN4 OpenRedBlueDoors OpenRedBlueDoorsDebug OpenRedDoor OpenTwoDoors Pickup
    PickupAbove PickupDist PickupDistDebug PickupLoc PutNextLocal PutNextLocalS5N3 PutNextLocalS6N4
    PutNextS4N1 PutNextS5N1 PutNextS5N2 PutNextS6N3 PutNextS7N4 Synth SynthLoc SynthSeq
    UnblockPickup UnlockLocal UnlockLocalDist UnlockPickup UnlockPickupDist UnlockToUnlock
"""
_CHANGED = """
    GoToImpUnlock OpenDoorsOrderN2Debug OpenDoorsOrderN4Debug PutNextS5N2Carrying
    PutNextS6N3Carrying PutNextS7N4Carrying Unlock
"""
_PATTERNS = """
    MazeSimple DungeonMazeScaled RoomsFabric ObstaclesBlackdots ObstaclesAngular ObstaclesHogs3
"""


def _id(family: str, name: str) -> str:
    return f"{family}-{name}" if name.endswith("-v1") else f"{family}-{name}-v0"


IDS = {
    **{_id("MiniGrid", row.split(":")[0]): int(row.split(":")[1]) for row in _MINIGRID.split()},
    **{_id("BabyAI", name): 0 for name in _BABYAI.split()},
}
REFUSED = {
    **{
        f"BabyAI-{name}-v0": f"minigrid has changed this level. 'minigrid:BabyAI-{name}-v1' is its "
        "new one, in Gymnasium's form."
        for name in _CHANGED.split()
    },
    **{
        f"MiniGrid-WFC-{name}-v0": "minigrid's wheel lacks the images that its levels are made of."
        for name in _PATTERNS.split()
    },
    "BabyAI-SynthS5R2-v0": "some of its resets never end, in minigrid as in EnvPool.",
}

_COLOURS = ("red", "green", "blue", "purple", "yellow", "grey")
_OBJECTS = ("key", "ball", "box")
_FETCH = ("get", "go get", "fetch", "go fetch", "you must fetch")
# Where `mission_id` varies, it counts through these words, the last the fastest.
_MISSIONS: dict[str, tuple[str, list[tuple[str, ...]]]] = {
    "Fetch": ("{} a {} {}", [_FETCH, _COLOURS, _OBJECTS[:2]]),
    "GoToDoor": ("go to the {} door", [_COLOURS]),
    "GoToObject": ("go to the {} {}", [_COLOURS, _OBJECTS]),
    "PutNear": ("put the {} {} near the {} {}", [_COLOURS, _OBJECTS] * 2),
    "UnlockPickup": ("pick up the {} box", [_COLOURS]),
}


class MiniGridTask(PackagedTask):
    needs = ("minigrid", "minigrid")

    def __init__(self, task_id: str, options: dict[str, Any]) -> None:
        is_babyai = task_id.startswith("BabyAI")
        defaults = {"max_episode_steps": IDS[task_id], "agent_view_size": 7}
        defaults["mission_bytes"] = 512 if is_babyai else 96
        super().__init__(task_id, f"minigrid:{task_id}", defaults, options)
        self.info_spec = {"agent_pos": (np.int32, (2,)), "mission_id": (np.int32, ())}
        self.functions = {"decode_mission": decode_mission}
        self._given.pop("mission_bytes", None)
        kind = "BabyAI" if is_babyai else task_id.split("-")[1]
        self.conversion = functools.partial(_Grid, kind=kind, size=self.options["mission_bytes"])

    def _arguments(self) -> dict[str, Any]:
        """The keywords for `gym.make`. The env gets the time limit, as its reward depends on it."""
        limit = self.options["max_episode_steps"]
        return {"max_episode_steps": None, **({"max_steps": limit} if limit else {}), **self._given}


def decode_mission(mission: np.ndarray) -> Any:
    """The text of one mission, or an array of the texts of a batch."""
    rows = np.asarray(mission, np.uint8)
    texts = [row.tobytes().partition(b"\0")[0].decode() for row in np.atleast_2d(rows)]
    return texts[0] if rows.ndim == 1 else np.array(texts, object)


class _Grid(Conversion):
    def __init__(self, env: gym.Env, kind: str, size: int) -> None:
        super().__init__(env)
        space: Any = env.observation_space
        mission = gym.spaces.Box(0, 255, (size,), np.uint8)
        self.observation_space = gym.spaces.Dict(
            [("direction", space["direction"]), ("image", space["image"]), ("mission", mission)]
        )
        if kind == "Dynamic":
            self.action_space = gym.spaces.Discrete(3)
        self._size, self._other_id = size, -1 if kind == "BabyAI" else 0
        template, words = _MISSIONS.get(kind, ("", []))
        missions = itertools.starmap(template.format, itertools.product(*words))
        self._ids = {text: number for number, text in enumerate(missions)}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        with contextlib.redirect_stdout(None):  # BabyAI prints each level that it draws in vain.
            return super().reset(seed=seed, options=options)

    def observation(self, observation: Any) -> Any:
        text = observation["mission"].encode()
        if len(text) >= self._size:
            raise ValueError(f"mission_bytes={self._size} is too few for the mission {text!r}.")
        return observation | {"mission": np.frombuffer(text.ljust(self._size, b"\0"), np.uint8)}

    def info(self, observation: Any, info: dict[str, Any]) -> dict[str, Any]:
        return {
            "agent_pos": np.array(self.unwrapped.agent_pos, np.int32),  # type: ignore[attr-defined]
            "mission_id": self._ids.get(observation["mission"], self._other_id),
        }
