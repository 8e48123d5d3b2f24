"""Loading what `torch.save` wrote, under the names that its layers had before any `torch.compile`."""

from pathlib import Path
from typing import IO, Any

import torch


def plain_name(name: Any) -> Any:
    return name.replace("_orig_mod.", "") if isinstance(name, str) else name


def load_tensors(file: Path | IO[bytes]) -> Any:
    """A state dict or a tuple of them, on the CPU. Nothing in the file is run."""
    return _renamed(torch.load(file, map_location="cpu", weights_only=True))


def _renamed(saved: Any) -> Any:
    if isinstance(saved, tuple | list):
        return type(saved)(map(_renamed, saved))
    if isinstance(saved, dict):
        return type(saved)({plain_name(name): value for name, value in saved.items()})
    return saved
