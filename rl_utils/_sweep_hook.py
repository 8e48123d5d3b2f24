"""How a sweep hears of a run's progress."""

from collections.abc import Callable
from pathlib import Path

# A sweep sets this. It is called with the folder after each checkpoint, and evaluations then checkpoint too.
after_checkpoint: Callable[[Path], None] | None = None
