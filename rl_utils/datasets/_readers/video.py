"""The frames of an MP4 file, as colours or as LeRobot's depth codes."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rl_utils.datasets._errors import reading
from rl_utils.errors import UserError, import_extra

_DEPTH_BITS = 12


def images_at(path: Path, times: np.ndarray, fps: float, about: dict[str, Any]) -> Iterator[np.ndarray]:
    """The frames at these rising times, in seconds. `about` is what info.json says of the video."""
    av, tolerance = import_extra("av", "datasets", "reading video"), 0.5 / fps
    # The file is opened here, and the format named, so that FFmpeg follows no playlist to another file or host.
    with reading(path), path.open("rb") as file, av.open(file, format="mp4") as container:
        frames, frame = _frames_from(container, times[0], tolerance), None
        for time in times:
            while frame is None or frame.time < time - tolerance:
                if (frame := next(frames, None)) is None:
                    raise UserError(f"{path} ends before {time:.2f} s, where the tables have a row")
            if frame.time > time + tolerance:
                raise UserError(f"{path} has no frame at {time:.2f} s, where the tables have a row")
            yield _as_image(frame, about)


def _frames_from(container: Any, start: float, tolerance: float) -> Iterator[Any]:
    """Decoded frames, of which the first is no later than `start`, if the video has such a frame.

    A seek finds the key frame that is *decoded* before a time. In HEVC it may be shown after that time, and the frames
    between need the key frame before it. So seek further back until the first frame is early enough.
    """
    stream, margin = container.streams.video[0], 0.0
    while True:
        container.seek(int((start - margin) / stream.time_base), stream=stream)
        frames = container.decode(stream)
        first = list(itertools.islice(frames, 1))
        if margin > start or (first and first[0].time <= start + tolerance):
            return itertools.chain(first, frames)
        margin = 2 * margin + 4 * tolerance


def _as_image(frame: Any, about: dict[str, Any]) -> np.ndarray:
    """Colours as uint8 (height, width, 3), and depth as float32 metres (height, width, 1)."""
    bits, is_gray = frame.format.components[0].bits, len(frame.format.components) == 1
    is_depth = about.get("is_depth_map") or about.get("video.is_depth_map")
    # Before LeRobot 0.6, a depth map was an ordinary 8-bit video, with nothing to say what its values mean.
    if is_depth and (bits > 8 or "video.depth_min" in about):
        if bits != _DEPTH_BITS:
            raise UserError(f"it is a depth map of {bits}-bit codes, where LeRobot's have {_DEPTH_BITS} bits")
        return _metres(_first_plane(frame), about)
    if is_gray and bits > 8:
        return _first_plane(frame)
    return frame.to_ndarray(format="rgb24")


def _first_plane(frame: Any) -> np.ndarray:
    """uint16 (height, width, 1), just as it was decoded: a conversion by FFmpeg would rescale the values."""
    plane = frame.planes[0]
    padded = np.frombuffer(plane, ">u2" if frame.format.is_big_endian else "<u2").reshape(-1, plane.line_size // 2)
    return padded[: frame.height, : frame.width, None].astype(np.uint16)


def _metres(codes: np.ndarray, about: dict[str, Any]) -> np.ndarray:
    """The codes are evenly spaced from depth_min to depth_max: in depth, or with use_log in log(depth + shift)."""
    try:
        near, far = float(about["video.depth_min"]), float(about["video.depth_max"])
        shift = float(about["video.shift"]) if about["video.use_log"] else None
    except KeyError as error:
        raise UserError(f"it is a depth map, and info.json lacks the {error} that gives its metres") from error
    fractions = codes / (2**_DEPTH_BITS - 1)
    if shift is None:
        return (near + fractions * (far - near)).astype(np.float32)
    return ((near + shift) * ((far + shift) / (near + shift)) ** fractions - shift).astype(np.float32)
