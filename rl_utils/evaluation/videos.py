"""Recording an env to an H.264 file, frame by frame and with no display."""

from pathlib import Path
from typing import Any

import cv2
import gymnasium as gym
import numpy as np

from rl_utils.envs import rendering
from rl_utils.errors import notice, one_line


def _as_uint8(frame: np.ndarray) -> np.ndarray:
    if frame.dtype == np.uint8:
        return frame
    values = np.nan_to_num(frame.astype(np.float32), posinf=0, neginf=0)
    # Floats run from 0 to 1, or a little over. One that reaches 2 must run to 255, as whole numbers do.
    if frame.dtype.kind in "fb" and values.max() < 2:
        values *= 255
    elif values.max() > 255:  # such as a camera of 16 bits
        values *= 255 / values.max()
    return values.clip(0, 255).round().astype(np.uint8)


class Recorder:
    """A failure to render or encode is reported once and stops the video, never the evaluation."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._writer: Any = None
        self._stopped = False

    def add_frame(self, env: gym.Env) -> None:
        if self._stopped:
            return
        try:
            frame = _as_uint8(rendering.render(env))
            if self._writer is None:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                # Atari's metadata gives the emulator's rate, and an agent sees every fourth frame.
                fps = 15 if env.has_wrapper_attr("ale") else env.metadata.get("render_fps", 30)
                self._size = frame.shape[1], frame.shape[0]
                self._writer = rendering.require_encoder().write_frames(
                    str(self._path.absolute()), self._size, fps=fps, macro_block_size=2, quality=7
                )
                self._writer.send(None)
            self._writer.send(cv2.resize(frame, self._size))  # ffmpeg takes frames of one size only.
        except Exception as error:  # OpenGL, pygame and ffmpeg share no error type
            hint = ': pip install "cleanrl-compressed[video]"' if "pygame" in str(error) else ""
            notice(f"warning: no video was recorded ({one_line(error)}){hint}")
            self.close()
            self._path.unlink(missing_ok=True)

    def close(self) -> None:
        self._stopped = True
        if self._writer is not None:
            self._writer.close()
