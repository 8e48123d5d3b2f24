"""The scores of a random agent and of a human tester on the 57 Atari games, and which game an env id names.

The figures are DeepMind's, as given in DQN Zoo (google-deepmind/dqn_zoo, `dqn_zoo/atari_data.py`, Apache-2.0).
They were measured with up to 30 no-ops at the start, and a cap of 108,000 frames. Dopamine's table has the same
figures, except that it gives 0 for VideoPinball's random score and has no human score for Defender or Surround.
"""

import re
from typing import NamedTuple

CREDIT = "Random and human scores are from DeepMind's DQN Zoo (atari_data.py)."

RANDOM_AND_HUMAN = {
    "Alien": (227.8, 7127.7),
    "Amidar": (5.8, 1719.5),
    "Assault": (222.4, 742.0),
    "Asterix": (210.0, 8503.3),
    "Asteroids": (719.1, 47388.7),
    "Atlantis": (12850.0, 29028.1),
    "BankHeist": (14.2, 753.1),
    "BattleZone": (2360.0, 37187.5),
    "BeamRider": (363.9, 16926.5),
    "Berzerk": (123.7, 2630.4),
    "Bowling": (23.1, 160.7),
    "Boxing": (0.1, 12.1),
    "Breakout": (1.7, 30.5),
    "Centipede": (2090.9, 12017.0),
    "ChopperCommand": (811.0, 7387.8),
    "CrazyClimber": (10780.5, 35829.4),
    "Defender": (2874.5, 18688.9),
    "DemonAttack": (152.1, 1971.0),
    "DoubleDunk": (-18.6, -16.4),
    "Enduro": (0.0, 860.5),
    "FishingDerby": (-91.7, -38.7),
    "Freeway": (0.0, 29.6),
    "Frostbite": (65.2, 4334.7),
    "Gopher": (257.6, 2412.5),
    "Gravitar": (173.0, 3351.4),
    "Hero": (1027.0, 30826.4),
    "IceHockey": (-11.2, 0.9),
    "Jamesbond": (29.0, 302.8),
    "Kangaroo": (52.0, 3035.0),
    "Krull": (1598.0, 2665.5),
    "KungFuMaster": (258.5, 22736.3),
    "MontezumaRevenge": (0.0, 4753.3),
    "MsPacman": (307.3, 6951.6),
    "NameThisGame": (2292.3, 8049.0),
    "Phoenix": (761.4, 7242.6),
    "Pitfall": (-229.4, 6463.7),
    "Pong": (-20.7, 14.6),
    "PrivateEye": (24.9, 69571.3),
    "Qbert": (163.9, 13455.0),
    "Riverraid": (1338.5, 17118.0),
    "RoadRunner": (11.5, 7845.0),
    "Robotank": (2.2, 11.9),
    "Seaquest": (68.4, 42054.7),
    "Skiing": (-17098.1, -4336.9),
    "Solaris": (1236.3, 12326.7),
    "SpaceInvaders": (148.0, 1668.7),
    "StarGunner": (664.0, 10250.0),
    "Surround": (-10.0, 6.5),
    "Tennis": (-23.8, -8.3),
    "TimePilot": (3568.0, 5229.2),
    "Tutankham": (11.4, 167.6),
    "UpNDown": (533.4, 11693.2),
    "Venture": (0.0, 1187.5),
    "VideoPinball": (16256.9, 17667.9),
    "WizardOfWor": (563.5, 4756.5),
    "YarsRevenge": (3092.9, 54576.9),
    "Zaxxon": (32.5, 9173.3),
}

# Gymnasium allows a module's name and a colon in front of any id. Another module's `Pong-v0` is not Atari's.
_ENV_ID = re.compile(
    r"(?:ale_py:)?(?:ALE/(?P<new>[A-Za-z]+)(?:-ram)?-v5|(?P<old>[A-Za-z]+?)(?:-ram)?(?:NoFrameskip|Deterministic)?-v[04])"
)


class Game(NamedTuple):
    name: str
    family: str
    """The env id with a star for the game, such as `ALE/*-v5`. Families differ in sticky actions and frame skip."""
    random: float
    human: float


def plain_id(env_id: str) -> str:
    """`ale_py:ALE/Pong-v5` is `ALE/Pong-v5`. Other ids keep their module, since two modules may register one name."""
    return env_id.rpartition(":")[2] if find_game(env_id) else env_id


def find_game(env_id: str) -> Game | None:
    """The game that an env id names, if it is one of the 57."""
    match = _ENV_ID.fullmatch(env_id)
    if match is None:
        return None
    name = match["new"] or match["old"]
    if name not in RANDOM_AND_HUMAN or match["old"] == "Surround":  # Surround has only a v5 id.
        return None
    family = env_id.rpartition(":")[2].replace(name, "*", 1)
    return Game(name, family, *RANDOM_AND_HUMAN[name])
