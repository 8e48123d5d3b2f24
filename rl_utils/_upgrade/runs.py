"""The flags, checkpoints, logs and copies of scripts in earlier releases' runs, sweeps and Hub repos."""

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
    """Give a checkpoint of any version the entries of today's. `buffers.py` upgrades the buffer."""
    if envs := content["state"].get("envs"):
        _upgrade_envs(envs)
    log = content["state"].get("log", {})
    if store := log.pop("clips", None):  # Up to version 3, a log kept its open clips in a frame store.
        log |= {"references": store["references"], "picked": store["started"], "published": []}
        for maker in log["makers"]:
            maker["clip"] = store["open"].get(maker.pop("key") >> 32, (b"", b"", 0, 0))
    # Version 1 has only the mean of each evaluation, and success rates came later still.
    return {"episode_returns": [], "success_rates": []} | content


def _upgrade_envs(state: dict[str, Any]) -> None:
    state.setdefault("successes", [])
    for history in filter(None, state["histories"]):
        # Version 1 has neither the normalisers' statistics, nor a checksum of the rewards to verify a replay by.
        history.setdefault("normalisers", [])
        history.setdefault("checksum", None)


def event_file_ending(status: dict[str, Any], files_at_checkpoint: int) -> str:
    """How the name ends of an event file that the run began after its checkpoint. Today it ends in the run's id."""
    is_first_release = "machines" not in status  # It ended each name with the count of the earlier files.
    return f".{files_at_checkpoint}" if is_first_release else f".{status['id']}"


def record_of_first_push(flags: dict[str, Any], names: list[str]) -> dict[str, Any] | None:
    """The record that a push by the first release would keep today. `names` lists the files in its Hub repo."""
    model = f"{flags.get('exp_name', 'model')}.cleanrl_model"
    # That release never pushed `status.json`, so a repo with that file holds a run folder uploaded by other means.
    if not flags or model not in names or "status.json" in names:
        return None
    # It wrote the time with six decimals, and then a count. TensorBoard's writers put a host name there.
    events = [name for name in names if re.fullmatch(r"events\.out\.tfevents\.\d+\.\d{6}\.\d+", name)]
    return {"model": model, "files": [model, flags.get("script"), "args.json", "README.md", "replay.mp4", *events]}


def needs_an_earlier_release(script: bytes) -> bool:
    """Whether the script uses what CHANGELOG.md lists as removed. Every release's own scripts that do are found."""
    removed = (
        rb"import .*\b(NO_KEY|frame_store|ClipStore|BufferState)\b|\bcli\.main\(|\brun\.(loop|evaluating|make_envs)\("
    )
    return re.search(removed, script) is not None
