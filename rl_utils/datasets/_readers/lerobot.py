"""LeRobot's datasets, versions 2 and 3: numbers in Parquet tables, and cameras in videos or within those tables."""

import io
import json
import math
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from rl_utils._files.atomic import read_json
from rl_utils._files.kinds import Kind, kind_of
from rl_utils.datasets._episodes import Episode, RobotDataset, only_last, sparse_successes
from rl_utils.datasets._errors import reading
from rl_utils.datasets._origin import Origin
from rl_utils.datasets._readers import video
from rl_utils.errors import UserError, import_extra, notice, one_line

_BOOKKEEPING = ("timestamp", "frame_index", "episode_index", "index", "task_index")
# The names that each column of a step goes by. The first that the data has is used.
_STEP_COLUMNS = {
    "actions": ("action", "actions"),
    "rewards": ("next.reward", "reward"),
    "dones": ("next.done", "done"),
    "truncations": ("next.truncated", "truncated"),
    "successes": ("next.success", "success"),
}
_OBSERVATION_DTYPES = re.compile(r"video|image|bool|u?int\d*|float\d*")


def main_file(path: Path) -> Path | None:
    """The info.json of the LeRobot dataset whose folder, or whose info.json, `path` is."""
    info = path if path.parts[-2:] == ("meta", "info.json") else path / "meta" / "info.json"
    return info if info.is_file() else None


class LeRobot(RobotDataset):
    format = "lerobot"

    def __init__(self, info_file: Path) -> None:
        self._info_file, self._absolute_info_file = info_file, info_file.absolute()
        self._root, self._info = info_file.parents[1], read_json(info_file)
        self._parquet = import_extra("pyarrow.parquet", "datasets", "reading LeRobot's tables")
        version = str(self._info.get("codebase_version"))
        if not version.startswith(("v2.", "v3.")):
            raise UserError(f"{info_file} is of LeRobot's version {version}, and only versions 2 and 3 can be read")
        self._is_v2 = version.startswith("v2.")
        self._features: dict[str, Any] = self._entry("features")
        self._columns = {
            role: found[0]
            for role, names in _STEP_COLUMNS.items()
            if (found := [name for name in names if name in self._features])
        }
        if "actions" not in self._columns:
            raise UserError(f"{info_file} has no feature named action or actions, only {', '.join(self._features)}")
        self._keys = self._choose_observations()
        self._videos = [key for key in self._keys if self._features[key]["dtype"] == "video"]
        self._listed = self._list_episodes()
        self._table: tuple[Path | None, Any] = None, None  # In version 3, the next episode is mostly in the same file.
        if reason := self._why_incomplete(None):
            raise UserError(reason)
        self._absent = {key: self._why_incomplete(key) for key in self._videos}
        origin = Origin(
            fps=self._positive_entry("fps") if self._info.get("fps") else None,
            joint_names=self._joint_names(),
            tasks=tuple(dict.fromkeys(filter(None, map(_task, self._listed)))),
        )
        super().__init__(self._root, origin, sum(episode["length"] for episode in self._listed))

    def __reduce__(self) -> tuple[Any, ...]:
        return LeRobot, (self._absolute_info_file,)

    def why_absent(self, key: str) -> str | None:
        return self._absent.get(key)

    def _entry(self, name: str) -> Any:
        if self._info.get(name) is None:
            raise UserError(f"{self._info_file} lacks the entry {name}")
        return self._info[name]

    def _positive_entry(self, name: str) -> float:
        number = _as_number(self._entry(name), name, self._info_file)
        if number <= 0:
            raise UserError(f"{self._info_file} gives {name} as {number:g}, and it must be above 0")
        return number

    def _choose_observations(self) -> list[str]:
        """Those named observation.*, or in a dataset that has none, all that has no other known meaning."""
        known = {*_BOOKKEEPING, *(name for names in _STEP_COLUMNS.values() for name in names)}
        others = [name for name in self._features if name not in known]
        usable = [name for name in others if _OBSERVATION_DTYPES.fullmatch(self._features[name]["dtype"])]
        keys = [name for name in usable if name.startswith("observation")]
        keys = keys or [name for name in usable if not name.startswith(("next.", "action."))]
        if not keys:
            raise UserError(f"{self._info_file} lists no observations")
        if left_out := [name for name in others if name not in keys]:
            notice(f"left out {', '.join(left_out)} of {self._root}: not an observation, action, reward or end")
        return keys

    def _joint_names(self) -> dict[str, list[str]]:
        found = {}
        for key, name in {"action": self._columns["actions"], **{key: key for key in self._keys}}.items():
            feature = self._features[name]
            names = _flat_names(feature.get("names"))
            # Where there are not as many names as numbers, they name the axes, as an image's do.
            if feature["dtype"] not in ("video", "image") and names and feature.get("shape") == [len(names)]:
                found[key] = names
        return found

    def _list_episodes(self) -> list[dict[str, Any]]:
        meta = self._root / "meta"
        listed = []
        for path in [meta / "episodes.jsonl"] if self._is_v2 else meta.glob("episodes/**/*.parquet"):
            if reason := _why_unreadable(path):
                raise UserError(reason)
            with reading(path):
                if self._is_v2:
                    episodes = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
                else:
                    names = [name for name in self._parquet.read_schema(path).names if not name.startswith("stats/")]
                    episodes = self._parquet.read_table(path, columns=names).to_pylist()
                for episode in episodes:
                    counts = {name: int(_as_number(episode[name], name, path)) for name in ("episode_index", "length")}
                    listed.append(episode | counts)
        total = _as_number(self._info.get("total_episodes", len(listed)), "total_episodes", self._info_file)
        if len(listed) != total:
            raise UserError(f"{self._info_file} counts {total:g} episodes, and the files beside it list {len(listed)}")
        return sorted(listed, key=lambda episode: episode["episode_index"])

    def _why_incomplete(self, video_key: str | None) -> str | None:
        """What is wrong with the first of the tables, or of one camera's videos, that cannot be read."""
        paths = dict.fromkeys(self._file(episode, video_key) for episode in self._listed)
        return next(filter(None, map(_why_unreadable, paths)), None)

    def _file(self, episode: dict[str, Any], video_key: str | None = None) -> Path:
        """An episode's table, or one of its videos."""
        fields = {"episode_index": episode["episode_index"], "video_key": video_key}
        if self._is_v2:
            chunk = episode["episode_index"] // int(self._positive_entry("chunks_size"))
        else:
            prefix = f"videos/{video_key}" if video_key else "data"
            chunk, fields["file_index"] = episode[f"{prefix}/chunk_index"], episode[f"{prefix}/file_index"]
        fields |= {"episode_chunk": chunk, "chunk_index": chunk}  # as versions 2 and 3 name it
        entry = "video_path" if video_key else "data_path"
        template = self._entry(entry)
        try:
            name = Path(template.format(**fields))
        except (LookupError, ValueError, AttributeError, TypeError) as error:
            raise UserError(
                f"{self._info_file} has the {entry} {template!r}, which cannot be filled in from "
                f"{', '.join(fields)}: {one_line(error)}"
            ) from error
        if name.is_absolute() or ".." in name.parts:
            raise UserError(f"{self._info_file} names a file outside its folder: {name}")
        return self._root / name

    def _episodes(self) -> Iterator[Episode]:
        for episode in self._listed:
            table, length = self._rows(episode), episode["length"]
            if length == 0:
                continue
            rewards = self._column(table, self._columns["rewards"]) if "rewards" in self._columns else None
            terminations = self._terminations(table, rewards)
            yield Episode(
                actions=self._column(table, self._columns["actions"]),
                rewards=rewards,
                terminations=terminations,
                truncations=self._flags(table, "truncations") | (only_last(length) & ~terminations),
                has_next=~only_last(length),
                observations={key: self._observations(episode, table, key) for key in self._keys},
                task=_task(episode),
            )

    def _terminations(self, table: Any, rewards: np.ndarray | None) -> np.ndarray:
        """LeRobot's writers set next.done at a time limit too, so something else must say that the task ended."""
        dones = self._flags(table, "dones")
        if "truncations" in self._columns:
            return dones & ~self._flags(table, "truncations")
        if "successes" in self._columns:
            return dones & self._flags(table, "successes")
        if dones.any() and self._marks_every_end:
            return dones & sparse_successes(rewards, len(dones))
        return dones

    @cached_property
    def _marks_every_end(self) -> bool:
        """If some recording stops with no next.done, then this writer does not set it merely for stopping."""
        return all(self._flags(self._rows(episode), "dones")[-1:].all() for episode in self._listed)

    def _rows(self, episode: dict[str, Any]) -> Any:
        """An episode's table, without its images."""
        path, number = self._file(episode), episode["episode_index"]
        if self._table[0] != path:
            vectors = [key for key in self._keys if self._features[key]["dtype"] not in ("video", "image")]
            names = ["episode_index", *self._columns.values(), *vectors, *(["timestamp"] if self._videos else [])]
            with reading(path):
                if missing := sorted(set(names) - set(self._parquet.read_schema(path).names)):
                    raise UserError(f"{path} lacks the column {', '.join(missing)}")
                self._table = path, self._parquet.read_table(path, columns=names)
        rows = np.flatnonzero(self._table[1]["episode_index"].to_numpy() == number)
        if len(rows) != episode["length"]:
            raise UserError(f"{path} has {len(rows)} rows of episode {number}, listed with {episode['length']}")
        return self._table[1].take(rows)

    def _column(self, table: Any, name: str) -> np.ndarray:
        return np.array(table[name].to_pylist(), self._features[name]["dtype"])

    def _flags(self, table: Any, role: str) -> np.ndarray:
        if role not in self._columns:
            return np.zeros(len(table), bool)
        return self._column(table, self._columns[role]).reshape(-1).astype(bool)

    def _observations(self, episode: dict[str, Any], table: Any, key: str) -> Iterator[np.ndarray]:
        feature = self._features[key]
        if feature["dtype"] == "video":
            times = table["timestamp"].to_numpy().astype(float) + episode.get(f"videos/{key}/from_timestamp", 0)
            about = feature | (feature.get("video_info") or {}) | (feature.get("info") or {})
            yield from video.images_at(self._file(episode, key), times, self._positive_entry("fps"), about)
        elif feature["dtype"] == "image":
            yield from self._images_in_table(episode, key)
        else:
            yield from self._column(table, key)

    def _images_in_table(self, episode: dict[str, Any], key: str) -> Iterator[np.ndarray]:
        pillow, path = import_extra("PIL.Image", "datasets", "reading images"), self._file(episode)
        own_rows = [("episode_index", "==", episode["episode_index"])]
        with reading(path):
            for cell in self._parquet.read_table(path, columns=[key], filters=own_rows)[key]:
                if not cell["bytes"].is_valid:
                    raise UserError(f"{path} has only the names of the images of {key}, and not the images")
                image = pillow.open(io.BytesIO(cell["bytes"].as_py()), formats=["PNG", "JPEG", "TIFF"])
                yield np.asarray(image.convert("RGB") if image.mode == "P" else image)  # "P" indexes a palette.


def _flat_names(names: Any) -> list[str]:
    """LeRobot's versions write ["a", "b"], {"motors": ["a", "b"]} or {"a": 0, "b": 1}."""
    if isinstance(names, dict):
        is_numbered = all(isinstance(number, int) for number in names.values())
        names = sorted(names, key=names.__getitem__) if is_numbered else list(names.values())
    if isinstance(names, list):
        return [name for part in names for name in _flat_names(part)]
    return [names] if isinstance(names, str) else []


def _task(episode: dict[str, Any]) -> str | None:
    """An episode that has several tasks gets them in one text."""
    tasks = episode.get("tasks") or []
    return (tasks if isinstance(tasks, str) else "; ".join(map(str, tasks))) or None


def _as_number(value: Any, name: str, path: Path) -> float:
    """Other programs write this layout too, and some put their numbers in quotes."""
    try:
        if math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError):
        pass
    raise UserError(f"{path} gives {name} as {value!r}, which is no number")


def _why_unreadable(path: Path) -> str | None:
    if not path.is_file():
        return f"{path} is missing: the dataset was not copied or downloaded whole"
    with reading(path), path.open("rb") as file:
        kind = kind_of(file)
    return f"{path} is {kind}" if kind in (Kind.EMPTY, Kind.LFS_POINTER, Kind.WEB_PAGE) else None
