"""What `codec="auto"` does: deciding for each frame whether it goes into tiles or into residuals.

Trying both would not settle it, because tiles are costly at first and get cheap only as their parts come back. So the
choice goes by how a frame looks. Parts come back in images that are *drawn*, with flat areas and hard edges, and
hardly ever in those that are *shaded* by light, by a lens or by noise. The look depends on the frame alone, so a frame
that comes again, in the next stack, goes the same way and is found there.
"""

import numpy as np

from ..compiling import kernel
from .pool import TilePool

_SAMPLED_PIXELS = 256
_SMALL_FRAME = 512  # bytes; below this, a residual's hash and header cost more than it can gain

# Drawn images need not repeat: think of flat shapes under a moving camera. So the cost of tiles is watched as well.
# Atari's busiest games stay below 30% of the raw size, even at their start.
_WATCHED_FRAMES, _TOO_COSTLY = 256, 0.35
_FRAMES_WITHOUT_TILES = 2**15  # before they are tried again


def _sampled_pixels(height: int, width: int) -> np.ndarray:
    """Where to look in a flat frame. The rows go down evenly, and the columns jump by the golden ratio."""
    steps = np.arange(_SAMPLED_PIXELS)
    rows, columns = steps * (height - 1) // _SAMPLED_PIXELS, (steps * 0.618034 % 1 * (width - 1)).astype(int)
    return ((rows + 1) * width + columns + 1).astype(np.uint64)


@kernel
def look(frames: np.ndarray, sampled: np.ndarray, is_drawn: np.ndarray) -> int:
    """Judge each frame by how the sampled pixels compare with their neighbours. Returns how many are drawn."""
    for frame in range(len(frames)):
        pixels, flat, gentle = frames[frame].reshape(-1), 0, 0
        for at in sampled:
            pixel = np.float32(pixels[at])
            above, left = np.float32(pixels[at - np.uint64(frames.shape[2])]), np.float32(pixels[at - np.uint64(1)])
            step = max(abs(pixel - above), abs(pixel - left))
            flat += step == 0
            gentle += bool((step > 0) & (np.float32(32) * step <= abs(pixel)))
        # Atari's screens are over two fifths flat, with hardly any gentle steps. Renders have many of those.
        is_drawn[frame] = flat - 2 * gentle >= len(sampled) // 4
    return is_drawn.sum()


class Chooser:
    def __init__(self, tiles: TilePool, dtype: np.dtype) -> None:
        self._tiles = tiles
        # Numba lacks half floats, complex numbers and foreign byte orders. Their raw bits still show what is flat.
        is_known = dtype.isnative and dtype.char not in "?egFDG"
        self._dtype = dtype if is_known else np.dtype(f"u{min(dtype.itemsize, 8)}")
        self._frame_bytes = tiles.height * tiles.width
        self._is_small = self._frame_bytes < _SMALL_FRAME or min(tiles.height, tiles.width // dtype.itemsize) < 2
        self.sampled = _sampled_pixels(tiles.height, tiles.width // self._dtype.itemsize)
        self._watched_from = 0, 0  # the tiles' `frames_written` and `bytes_written` then
        self._frames_to_wait = 0

    def for_tiles(self, frames: np.ndarray) -> np.ndarray | bool:
        """Which of these contiguous uint8 frames should go into tiles: True for all, False for none, or a mask."""
        if self._is_small:
            return True
        new_frames = self._tiles.frames_written - self._watched_from[0]
        if new_frames >= _WATCHED_FRAMES:
            if self._tiles.bytes_written - self._watched_from[1] > _TOO_COSTLY * new_frames * self._frame_bytes:
                self._frames_to_wait = _FRAMES_WITHOUT_TILES
            self._watched_from = self._tiles.frames_written, self._tiles.bytes_written
        if self._frames_to_wait > 0:
            self._frames_to_wait -= len(frames)
            return False
        is_drawn = np.empty(len(frames), bool)
        count = look(frames.view(self._dtype), self.sampled, is_drawn)
        return is_drawn if 0 < count < len(frames) else count > 0
