"""Recording an env to an H.264 file, frame by frame and with no display."""

from pathlib import Path
from typing import Any

import gymnasium as gym

from rl_utils.envs import rendering
from rl_utils.errors import notice, one_line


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
            frame = rendering.render(env)
            if self._writer is None:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                # Atari's metadata gives the emulator's rate, and an agent sees every fourth frame.
                fps = 15 if env.has_wrapper_attr("ale") else env.metadata.get("render_fps", 30)
                self._writer = rendering.require_encoder().write_frames(
                    str(self._path.absolute()), frame.shape[1::-1], fps=fps, macro_block_size=2, quality=7
                )
                self._writer.send(None)
            self._writer.send(frame)
        except Exception as error:  # OpenGL, pygame and ffmpeg share no error type
            hint = ': pip install "cleanrl-compressed[video]"' if "pygame" in str(error) else ""
            notice(f"warning: no video was recorded ({one_line(error)}){hint}")
            self.close()
            self._path.unlink(missing_ok=True)

    def close(self) -> None:
        self._stopped = True
        if self._writer is not None:
            self._writer.close()
