"""The flags and checkpoints of runs from the first release."""

from typing import Any

from rl_utils.errors import notice


def library_frames(args: Any) -> dict[str, str]:
    """`RunArgs.library_frames`, for a script that does not declare it."""
    return {"CleanRL": "cleanrl_frames"} if hasattr(args, "cleanrl_frames") else {}


def warn_of_corrections(saved_flags: dict[str, Any]) -> None:
    """Say so if a run was saved with a flag whose result has been corrected since."""
    if saved_flags.get("cleanrl_frames") and "written_by" not in saved_flags:
        notice(
            "warning: this run was trained when --cleanrl-frames used other gray weights than CleanRL's. "
            "It now gets CleanRL's real frames, whose pixels differ, so it may score less until it has trained on them"
        )


def upgrade_checkpoint(content: dict[str, Any]) -> dict[str, Any]:
    """Version 1 has only the mean of each evaluation, and not its episodes. `buffers.py` upgrades the buffer."""
    return {"episode_returns": []} | content
