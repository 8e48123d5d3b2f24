"""Robot learning: the buffer's size with two cameras, and reading a LeRobot dataset before and after converting it.

python -m benchmark.robot
python -m benchmark.robot --tables batches --video-sizes 128
"""

import json
import os
import tempfile
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

import av
import cv2
import gymnasium as gym
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmark._common import hardware, in_new_process, peak_growth, resident, settled_resident, table, time_sampling
from benchmark._scenes import robot_steps
from cleanrl_compressed import rlpd_continuous_compressed as rlpd
from rl_utils import cli, datasets, flags
from rl_utils._display.terminal import short_errors
from rl_utils.datasets.__main__ import convert_file
from rl_utils.flags.hints import check_values
from rl_utils.hardware import machine

_CAMERAS, _FPS, _SIZE = ("front", "wrist"), 30, 128


@dataclass
class _Args:
    """Meta-World's drawer-open, with two cameras of 128x128."""

    steps: flags.PositiveInt = 2000
    """fresh steps of each policy; the datasets hold the expert's, in 20 episodes"""
    video_sizes: tuple[flags.ImageSize, ...] = (128, 480)
    """the heights at which the videos are made; from 480 on they are 4:3, as a real camera's"""
    tables: tuple[Literal["bytes", "batches"], ...] = ("bytes", "batches")
    """which to measure; batches also gives the memory of converting"""


def _bytes_row(policy: str, steps: int) -> list[str]:
    recorded = robot_steps(policy, steps + 1)
    space = gym.spaces.Dict({key: gym.spaces.Box(0, 255, rows.shape[1:], rows.dtype) for key, rows in recorded.items()})

    def filled(count: int) -> Any:
        rb = rlpd.CompressedReplayBuffer(count, space, gym.spaces.Box(-1, 1, (4,)))
        for step in range(count):
            obs, next_obs = ({key: rows[at : at + 1] for key, rows in recorded.items()} for at in (step, step + 1))
            rb.add(obs, next_obs, np.zeros(4), [0], [False])
        return rb

    filled(min(steps, 20))  # This loads the kernels.
    before = settled_resident()
    rb = filled(steps)
    size, raw = (settled_resident() - before) / len(rb), sum(rows[0].nbytes for rows in recorded.values())
    return [policy, f"{raw:,}", f"{size:,.0f}", f"{size / raw:.3f}"]


def _write_lerobot(folder: Path, recorded: dict[str, np.ndarray], episodes: int, length: int, height: int) -> None:
    """Version 2.1, with LeRobot's settings for video: AV1, a key frame every second frame, and a quality of 30."""
    width = height * 4 // 3 if height >= 480 else height
    features = {key: {"dtype": "video"} for key in _CAMERAS}
    features |= {name: {"dtype": "float32"} for name in ("action", "hand", "timestamp", "episode_index")}
    paths = {"data_path": "{episode_index}.parquet", "video_path": "{episode_index}-{video_key}.mp4"}
    info = {"codebase_version": "v2.1", "fps": _FPS, "chunks_size": 1000, "features": features, **paths}
    (folder / "meta").mkdir(parents=True)
    (folder / "meta/info.json").write_text(json.dumps(info))
    listed = (json.dumps({"episode_index": number, "length": length}) for number in range(episodes))
    (folder / "meta/episodes.jsonl").write_text("\n".join(listed))
    for number in range(episodes):
        rows = slice(number * length, (number + 1) * length)
        hands = recorded["hand"][rows].tolist()
        columns = {"action": hands, "hand": hands, "timestamp": np.arange(length) / _FPS}
        pq.write_table(pa.table(columns | {"episode_index": [number] * length}), folder / f"{number}.parquet")
        for key in _CAMERAS:
            with av.open(folder / f"{number}-{key}.mp4", "w") as video:
                stream: Any = video.add_stream("libsvtav1", _FPS, {"g": "2", "crf": "30", "preset": "12"})
                stream.width, stream.height, stream.pix_fmt = width, height, "yuv420p"
                for image in recorded[key][rows]:
                    resized = np.asarray(cv2.resize(image, (width, height)), np.uint8)
                    video.mux(stream.encode(av.VideoFrame.from_ndarray(resized, "rgb24")))
                video.mux(stream.encode())


def _converting_peak(source: Path, target: Path) -> int:
    """The most that the process holds."""
    with peak_growth() as peak, redirect_stdout(None):
        before = resident()
        convert_file(str(source), target, image_size=_SIZE)
    return before + peak[0]


def _batches_row(height: int, steps: int) -> list[str]:
    recorded, length, rng = robot_steps("expert", steps), max(steps // 20, 1), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        folder, peaks = Path(scratch), []
        for episodes in (2, 20):
            _write_lerobot(folder / str(episodes), recorded, episodes, length, height)
            peaks.append(in_new_process(_converting_peak, folder / str(episodes), folder / f"{episodes}.demos"))
        # This is the videos' best case: each stays open, and its images are not shrunk.
        names = [[folder / "20" / f"{number}-{key}.mp4" for key in _CAMERAS] for number in range(20)]
        videos: Any = [[stack.enter_context(av.open(name)) for name in cameras] for cameras in names]

        def seek(batch_size: int) -> None:
            for row in rng.integers(20 * length, size=batch_size).tolist():
                for video in videos[row // length]:
                    stream, time = video.streams.video[0], row % length / _FPS
                    video.seek(int(time / stream.time_base), stream=stream)
                    frames = (frame for frame in video.decode(stream) if frame.time > time - 0.5 / _FPS)
                    next(frames).to_ndarray(format="rgb24")

        demos = datasets.Demonstrations([folder / "20.demos"])

        def decode(batch_size: int) -> None:
            demos.observations(rng.integers(len(demos), size=batch_size))

        machine.keep_freed_memory()
        contestants = {"videos": SimpleNamespace(sample=seek), "ours": SimpleNamespace(sample=decode)}
        times = time_sampling(contestants, 64, rounds=7, batches=2)
        sizes = sum(name.stat().st_size for cameras in names for name in cameras), (folder / "20.demos").stat().st_size
    row = [str(height), *(f"{times[name] / 1000:.1f}" for name in times), f"{times['videos'] / times['ours']:.1f}x"]
    return [*row, *(f"{size / 1e6:.1f}" for size in sizes), f"{peaks[1] / peaks[0]:.2f}x"]


def _main(args: _Args) -> None:
    check_values(args)
    os.environ.setdefault("SVT_LOG", "1")  # The AV1 encoder then reports only errors.
    print(hardware(), "\n")
    if "bytes" in args.tables:
        rows = [in_new_process(_bytes_row, policy, args.steps) for policy in ("expert", "random")]
        print(table(["Policy", "Raw B a step", "Resident B a step", "Of raw"], rows))
    if "batches" in args.tables:
        header = ["Videos' height", "Seeking 64, ms", "Converted, ms", "Speed", "Videos MB", "Converted MB"]
        rows = [_batches_row(height, args.steps) for height in args.video_sizes]
        print(table([*header, "Memory to convert ten times as much"], rows))


if __name__ == "__main__":
    with short_errors():
        _main(cli.parse(_Args))
