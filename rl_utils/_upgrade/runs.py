"""The flags, checkpoints and copies of scripts in the folders of earlier releases' runs and sweeps."""

import re
from typing import Any

from rl_utils.errors import notice


def warn_of_corrections(saved_flags: dict[str, Any]) -> None:
    """Say so if a run was saved with a flag whose result has been corrected since."""
    if saved_flags.get("cleanrl_frames") and "written_by" not in saved_flags:
        notice(
            "warning: this run was trained when --cleanrl-frames used other gray weights than CleanRL's. "
            "It now gets CleanRL's real frames, whose pixels differ, so it may score less until it has trained on them"
        )


def upgrade_checkpoint(content: dict[str, Any]) -> dict[str, Any]:
    """Version 1 has only the mean of each evaluation, and not its episodes. `buffers.py` upgrades the buffer."""
    log = content["state"].get("log", {})
    if store := log.pop("clips", None):  # Up to version 3, a log kept its open clips in a frame store.
        log |= {"references": store["references"], "picked": store["started"], "published": []}
        for maker in log["makers"]:
            maker["clip"] = store["open"].get(maker.pop("key") >> 32, (b"", b"", 0, 0))
    return {"episode_returns": []} | content


def needs_an_earlier_release(script: bytes) -> bool:
    """Whether the script uses what CHANGELOG.md lists as removed. Every release's own scripts that do are found."""
    removed = (
        rb"import .*\b(NO_KEY|frame_store|ClipStore|BufferState)\b|\bcli\.main\(|\brun\.(loop|evaluating|make_envs)\("
    )
    return re.search(removed, script) is not None
