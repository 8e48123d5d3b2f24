"""What each departure from plain torch gains in a whole run. One must gain over 3% on some machine to stay.

python -m benchmark.tricks
"""

from dataclasses import dataclass

from benchmark._common import hardware, table
from benchmark._race import Contestant, race, ratio
from benchmark.training import COURSES
from rl_utils import cli, flags
from rl_utils._display.terminal import short_errors
from rl_utils.flags.hints import check_values

# The turns are short, since the gains are smaller than the machine's drift. Adam's moments take some 800 updates to
# decay into denormal numbers, so that trick gets a long warm-up.
_RACES = [
    ("DQN", COURSES["dqn"]._replace(round=200, turn=20), ("channels last",)),
    ("Rainbow's preset", COURSES["atari100k"]._replace(round=60, turn=10), ("PatchEncoder",)),
    ("DQN", COURSES["dqn"]._replace(warm_up=6000, round=200, turn=20), ("flushing denormals",)),
]


@dataclass
class _Args:
    """Each script beside itself with one trick left out. The runs have a process each, and take turns."""

    rounds: flags.Length = 11
    """stretches of each run that are timed; the table has the medians"""


def _main(args: _Args) -> None:
    check_values(args)
    rows = []
    for script, course, tricks in _RACES:
        contestants = {trick: Contestant({"device": "cpu"}, without=trick) for trick in ("", *tricks)}
        timings = race(course, contestants, args.rounds)
        rows += [[trick, script, ratio(timings[""], timings[trick])] for trick in tricks]
    print(f"{hardware()}\n\n{table(['Trick', 'In', 'Speed with it, without = 1 (range)'], rows)}")


if __name__ == "__main__":
    with short_errors():
        _main(cli.parse(_Args))
