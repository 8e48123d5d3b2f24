"""Turning a raw Atari screen into a frame, in the same way for envs and for datasets."""

import cv2
import numpy as np


def shrink(screen: np.ndarray) -> np.ndarray:
    """A raw screen, colour or gray, as an 84x84 gray frame."""
    small = cv2.resize(screen, (84, 84), interpolation=cv2.INTER_AREA)
    return cv2.cvtColor(small, cv2.COLOR_RGB2GRAY) if small.ndim == 3 else small
