"""LeRobot's datasets, versions 2 and 3: numbers in Parquet tables, and cameras in videos or within those tables."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rl_utils._files.atomic import read_json
from rl_utils._files.kinds import Kind, kind_of
from rl_utils.datasets._errors import reading
from rl_utils.datasets._origin import Origin
from rl_utils.datasets._robots.dataset import Episode, RobotDataset, only_last
from rl_utils.errors import UserError, import_extra, notice

_BOOKKEEPING = ("timestamp", "frame_index", "episode_index", "index", "task_index")
_ACTIONS, _REWARDS, _DONES = ("action", "actions"), ("next.reward", "reward"), ("next.done", "done")
_TRUNCATIONS = ("next.truncated", "truncated")


def main_file(path: Path) -> Path | None:
    """The info.json of the LeRobot dataset whose folder, or whose info.json, `path` is."""
    info = path if path.parts[-2:] == ("meta", "info.json") else path / "meta" / "info.json"
    return info if info.is_file() else None


class LeRobot(RobotDataset):
    format = "lerobot"

    def __init__(self, info_file: Path) -> None:
        self._root, self._info = info_file.parents[1], read_json(info_file)
        self._parquet = import_extra("pyarrow.parquet", "datasets", "reading LeRobot's tables")
        self._features: dict[str, Any] = self._info["features"]
        self._table: tuple[Path | None, Any] = None, None  # In version 3, the next episode is mostly in the same file.
        version = str(self._info.get("codebase_version"))
        if not version.startswith(("v2.", "v3.")):
            raise UserError(f"it is a LeRobot dataset of version {version}, and only versions 2 and 3 can be read")
        self._is_v2 = version.startswith("v2.")
        if self._named(_ACTIONS) is None:
            raise UserError(f"it has no feature named action or actions, only {', '.join(self._features)}")
        self._keys = self._observation_keys()
        self._listed = self._list_episodes()
        videos = [key for key in self._keys if self._features[key]["dtype"] == "video"]
        for path in dict.fromkeys(self._file(episode, key) for episode in self._listed for key in (None, *videos)):
            _check_present(path)
        super().__init__(self._root, Origin(), sum(episode["length"] for episode in self._listed))

    def _named(self, names: tuple[str, ...]) -> str | None:
        return next((name for name in names if name in self._features), None)

    def _observation_keys(self) -> list[str]:
        """Those named observation.*, or in a dataset that has none, all that has no other known meaning."""
        known = (*_BOOKKEEPING, *_ACTIONS, *_REWARDS, *_DONES, *_TRUNCATIONS)
        others = [name for name in self._features if name not in known]
        usable = [name for name in others if self._features[name]["dtype"] != "string"]
        keys = [name for name in usable if name.startswith("observation")]
        keys = keys or [name for name in usable if not name.startswith(("next.", "action."))]
        if not keys:
            raise UserError("it has no observations")
        if left_out := [name for name in others if name not in keys]:
            notice(f"left out {', '.join(left_out)} of {self._root}: not an observation, action, reward or end")
        return keys

    def _list_episodes(self) -> list[dict[str, Any]]:
        if self._is_v2:
            lines = (self._root / "meta" / "episodes.jsonl").read_bytes().splitlines()
            listed = [json.loads(line) for line in lines if line.strip()]
        else:
            listed = []
            for path in self._root.glob("meta/episodes/**/*.parquet"):
                _check_present(path)
                names = [name for name in self._parquet.read_schema(path).names if not name.startswith("stats/")]
                listed += self._parquet.read_table(path, columns=names).to_pylist()
        if len(listed) != self._info.get("total_episodes", len(listed)):
            raise UserError(f"its meta folder lists {len(listed)} episodes of {self._info['total_episodes']}")
        return sorted(listed, key=lambda episode: episode["episode_index"])

    def _file(self, episode: dict[str, Any], video_key: str | None = None) -> Path:
        """An episode's table, or one of its videos."""
        if self._is_v2:
            number = episode["episode_index"]
            fields = {"episode_index": number, "episode_chunk": number // self._info["chunks_size"]}
        else:
            prefix = f"videos/{video_key}" if video_key else "data"
            fields = {name: episode[f"{prefix}/{name}"] for name in ("chunk_index", "file_index")}
        name = Path(self._info["video_path" if video_key else "data_path"].format(video_key=video_key, **fields))
        if name.is_absolute() or ".." in name.parts:
            raise UserError(f"its info.json names a file outside its folder: {name}")
        return self._root / name

    def _episodes(self) -> Iterator[Episode]:
        for episode in self._listed:
            table, length = self._numbers(episode), episode["length"]
            if len(table) != length:
                raise UserError(
                    f"episode {episode['episode_index']} has {len(table)} rows, and is listed with {length}"
                )
            actions, rewards, dones, cut = (
                self._column(table, name) if (name := self._named(names)) else None
                for names in (_ACTIONS, _REWARDS, _DONES, _TRUNCATIONS)
            )
            cut = np.zeros(length, bool) if cut is None else cut.reshape(-1).astype(bool)
            terminations = np.zeros(length, bool) if dones is None else dones.reshape(-1).astype(bool) & ~cut
            yield Episode(
                actions=np.asarray(actions),
                rewards=rewards,
                terminations=terminations,
                truncations=cut | (only_last(length) & ~terminations),
                has_next=~only_last(length),
                observations={key: self._observations(episode, table, key) for key in self._keys},
            )

    def _numbers(self, episode: dict[str, Any]) -> Any:
        """An episode's rows, without their pictures."""
        path = self._file(episode)
        if self._table[0] != path:
            names = [name for name, about in self._features.items() if about["dtype"] not in ("video", "image")]
            with reading(path):
                self._table = path, self._parquet.read_table(path, columns=names)
        table = self._table[1]
        return table.take(np.flatnonzero(table["episode_index"].to_numpy() == episode["episode_index"]))

    def _column(self, table: Any, name: str) -> np.ndarray:
        return np.array(table[name].to_pylist(), self._features[name]["dtype"])

    def _observations(self, episode: dict[str, Any], table: Any, key: str) -> Iterator[np.ndarray]:
        if self._features[key]["dtype"] == "video":
            times = table["timestamp"].to_numpy().astype(float) + episode.get(f"videos/{key}/from_timestamp", 0)
            yield from _frames(self._file(episode, key), times, self._info["fps"])
        elif self._features[key]["dtype"] == "image":
            image = import_extra("PIL.Image", "datasets", "reading pictures")
            own_rows = [("episode_index", "==", episode["episode_index"])]
            for cell in self._parquet.read_table(self._file(episode), columns=[key], filters=own_rows)[key]:
                yield np.asarray(image.open(io.BytesIO(cell["bytes"].as_py()), formats=["PNG", "JPEG", "TIFF"]))
        else:
            yield from self._column(table, key)


def _check_present(path: Path) -> None:
    if not path.is_file():
        raise UserError(f"{path} is missing: the dataset was not copied or downloaded whole")
    with path.open("rb") as file:
        if (kind := kind_of(file)) in (Kind.EMPTY, Kind.LFS_POINTER, Kind.WEB_PAGE):
            raise UserError(f"{path} is {kind}")


def _frames(path: Path, times: np.ndarray, fps: float) -> Iterator[np.ndarray]:
    """The video's frames at these rising times, in seconds, as uint8 (height, width, 3). It seeks only once."""
    av, tolerance = import_extra("av", "datasets", "reading video"), 0.5 / fps
    # The file is opened here, and the format named, so that FFmpeg follows no playlist to another file or host.
    with reading(path), path.open("rb") as file, av.open(file, format="mp4") as container:
        stream = container.streams.video[0]
        container.seek(int(times[0] / stream.time_base), stream=stream)  # This finds the key frame before.
        frames, frame = container.decode(stream), None
        for time in times:
            while frame is None or frame.time < time - tolerance:
                if (frame := next(frames, None)) is None:
                    raise UserError(f"{path} ends before {time:.2f} s, where the tables have a row")
            if frame.time > time + tolerance:
                raise UserError(f"{path} has no frame at {time:.2f} s, where the tables have a row")
            yield frame.to_ndarray(format="rgb24")
