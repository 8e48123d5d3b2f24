"""Draw how tiles cut up real frames, for the manual.

python -m benchmark.tiles_picture docs/images/tiles.png
"""

from dataclasses import dataclass
from itertools import product
from pathlib import Path

import tyro
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from benchmark._recording import record
from rl_utils import cli

_HEIGHT, _WIDTH = 6, 8
# The last tile of a row moves inwards, so that it is as wide as the others.
_CORNERS = list(product(range(0, 84, _HEIGHT), [*range(0, 80, _WIDTH), 84 - _WIDTH]))


@dataclass
class _Args:
    """Draw a MsPacman frame with its tiles, and which tiles of the next frame must be stored."""

    out: tyro.conf.Positional[Path]
    """the image to write"""
    steps: int = 2100
    """steps of a random policy before the frame"""


def _main(args: _Args) -> None:
    frames = record("MsPacmanNoFrameskip-v4", args.steps).frames[: args.steps]
    tiles = [[frame[y : y + _HEIGHT, x : x + _WIDTH].tobytes() for y, x in _CORNERS] for frame in frames]
    known = {tile for earlier in tiles[:-1] for tile in earlier}
    changed = [index for index, tile in enumerate(tiles[-1]) if tile != tiles[-2][index]]
    new = [index for index in changed if tiles[-1][index] not in known]

    figure = Figure(figsize=(7.4, 4.3), layout="constrained")
    left, right = figure.subplots(1, 2)
    for axes, frame in ((left, frames[-2]), (right, frames[-1])):
        axes.imshow(frame, cmap="gray", extent=(0, 84, 84, 0), interpolation="nearest")
        axes.set_axis_off()
    for index, (y, x) in enumerate(_CORNERS):
        left.add_patch(Rectangle((x, y), _WIDTH, _HEIGHT, fill=False, color="deepskyblue", linewidth=0.5))
        if index in changed:
            colour = "red" if index in new else "gold"
            right.add_patch(Rectangle((x, y), _WIDTH, _HEIGHT, fill=False, color=colour, linewidth=1.6))
    left.set_title(f"A frame is {len(_CORNERS)} tiles of {_HEIGHT}x{_WIDTH}", fontsize=10)
    counts = f"{len(changed) - len(new)} seen before (yellow), {len(new)} new (red)"
    right.set_title(f"In the next frame {len(changed)} differ:\n{counts}", fontsize=10)
    figure.savefig(args.out, dpi=100)


if __name__ == "__main__":
    _main(cli.parse(_Args))
