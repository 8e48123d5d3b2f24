"""Cutting local paths down to their last part before a push, since the rest often holds the user's name."""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.summary.writer.record_writer import RecordWriter

from rl_utils._display.escaping import is_local_path, last_part, without_local_paths, without_paths_in_text
from rl_utils._files import events
from rl_utils._files.run_folder import EVENTS
from rl_utils.errors import notice

# These flags name a file or a folder, unless they hold the id of a Hub repo or of a Minari dataset.
_FILE_FLAGS = {"dataset", "expert", "init_model", "save_dataset", "log_dataset"}
_REMOTE_ID = re.compile(r"(?!runs/)([\w.-]+/[\w.-]+|[\w/-]+-v\d+)")
# These hold names such as ALE/Pong-v5 and pixels/front, whatever lies on the disk.
_NAME_FLAGS = {"env_id", "compression", "observation_keys", "rename"}


def public_flags(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags, with only the last part of each local path, also in lists and dicts."""
    return {name: _public_value(value, name) for name, value in flags.items()}


def public_event_files(folder: Path, flags: dict[str, Any]) -> dict[str, Path | bytes]:
    """A folder's TensorBoard files, by their names in the repo.

    A run's own hold only numbers. `SummaryWriter` puts the host's name in a file's name, and CleanRL logs its flags.
    """
    paths = {text: last_part(text) for name, value in flags.items() for text in _paths_in(value, name)}
    files: dict[str, Path | bytes] = {}
    for index, path in enumerate(sorted(folder.glob(EVENTS))):
        if events.OUR_NAME.fullmatch(path.name):
            files[path.name] = path
            continue
        name = re.sub(r"^(events\.out\.tfevents\.\d{10})\..*", rf"\1.{index}", path.name)
        try:
            files[name] = _public_events(path.read_bytes(), paths)
        except DecodeError:
            notice(f"warning: {path} is damaged, so it is not pushed")
    return files


def _public_value(value: Any, flag: str) -> Any:
    if flag in _NAME_FLAGS:
        return value
    if flag in _FILE_FLAGS and isinstance(value, list | tuple):
        return [_public_value(item, flag) for item in value]
    return last_part(str(value)) if _is_path(value, flag) else without_local_paths(value)


def _paths_in(value: Any, flag: str) -> Iterator[str]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _paths_in(item, flag)
    elif flag not in _NAME_FLAGS and _is_path(value, flag):
        yield str(value)


def _is_path(value: Any, flag: str) -> bool:
    names_a_file = flag in _FILE_FLAGS and isinstance(value, str) and not _REMOTE_ID.fullmatch(value)
    return names_a_file or is_local_path(value)


def _public_events(data: bytes, paths: dict[str, str]) -> bytes:
    """`paths` has the last part of each path that is known from the flags."""
    result = io.BytesIO()
    for event, record in events.records(data):
        values = event.summary.value
        if any(_plugin(value) == "hparams" for value in values):
            continue  # This plugin keeps the flags in a format of its own. The card has them anyway.
        texts = [value.tensor.string_val for value in values if _plugin(value) == "text"]
        if not texts:
            result.write(record)
            continue
        for strings in texts:
            for index, string in enumerate(strings):
                text = string.decode(errors="replace")
                for path in sorted(paths, key=len, reverse=True):
                    text = text.replace(path, paths[path])
                strings[index] = without_paths_in_text(text).encode()
        RecordWriter(result).write(event.SerializeToString())
    return result.getvalue()


def _plugin(value: Any) -> str:
    """The part of TensorBoard that shows this value."""
    return str(value.metadata.plugin_data.plugin_name)
