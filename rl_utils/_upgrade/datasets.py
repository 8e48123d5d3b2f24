"""The datasets of earlier releases, and what their checkpoints and pickles say about them."""

from collections.abc import Collection
from typing import Any

from rl_utils.errors import notice


def upgrade_demonstrations_state(
    saved: dict[str, Any], own: dict[str, Any], formats: Collection[str]
) -> dict[str, Any]:
    """A state with no version is from when LIBERO's actions were read a step late, and time limits as terminations.

    Its first checksum covers those. The others cover the observations, and still tell whether the data is the same.
    """
    if "version" in saved:
        return saved
    numbers, *observations = saved["checksums"]
    own_numbers, *own_observations = own["checksums"]
    if numbers != own_numbers and observations == own_observations and {"robomimic", "lerobot"} & set(formats):
        notice(
            "warning: this run began when LIBERO's actions were read a step late, and time limits in LeRobot's and "
            "robomimic's files as terminations. It goes on with the corrected steps"
        )
        numbers = own_numbers
    return saved | {"version": own["version"], "checksums": [numbers, *observations]}
