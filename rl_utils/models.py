"""`.cleanrl_model` files: a torch state dict, or a tuple of them, with CleanRL's parameter names."""

import hashlib
import io
import re
import zipfile
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from rl_utils._storage import saved_args
from rl_utils._storage.files import write_bytes
from rl_utils._storage.folder import MODEL_SUFFIX, best_model
from rl_utils.errors import UserError, one_line

__all__ = ["SavedModel", "find_model", "load_model", "save_model"]

_Model = TypeVar("_Model", bound=nn.Module | tuple[nn.Module, ...])


class SavedModel(NamedTuple):
    path: Path
    flags: dict[str, Any]  # from the `args.json` beside it; empty if there is none
    downloaded: bool

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.path.read_bytes()).hexdigest()[:12]


def find_model(source: str | PathLike[str]) -> SavedModel:
    """The model that a user means by a file, a run folder (its best model, else its latest) or a Hub repo id."""
    path, downloaded = Path(source).expanduser(), isinstance(source, str) and _is_repo_id(source)
    if downloaded:
        from rl_utils import huggingface

        path = huggingface.pull_from_hub(str(source))
    elif not (source and path.exists()):
        raise UserError(f"{str(source)!r} is not a model file, a run folder or a Hub repo id (owner/name)")
    elif path.is_dir():
        path = best_model(path)
    flags = saved_args.read(path.parent) if (path.parent / saved_args.FILE).is_file() else {}
    return SavedModel(path, flags, downloaded)


def _is_repo_id(source: str) -> bool:
    """A mistyped path such as `runs/x` must not be sent to the Hub, so an owner that is a folder here is no owner."""
    shaped = re.fullmatch(r"[\w-][\w.-]*/\w[\w.-]*", source) is not None and not source.endswith(MODEL_SUFFIX)
    return shaped and not source.startswith("runs/") and not Path(source).parent.exists()


def save_model(model: nn.Module | tuple[nn.Module, ...], path: str | PathLike[str]) -> None:
    """Save the weights of a network, or of a tuple of networks, atomically and on the CPU."""

    def weights(network: nn.Module) -> dict[str, torch.Tensor]:
        return {name: value.cpu().contiguous() for name, value in network.state_dict().items()}

    content = io.BytesIO()  # torch.save reports a full disk as an obscure RuntimeError
    torch.save(tuple(map(weights, model)) if isinstance(model, tuple) else weights(model), content)
    write_bytes(Path(path), content.getvalue())


def load_model(model: _Model, path: str | PathLike[str], device: torch.device | str = "cpu") -> _Model:
    """Load a file's weights into `model`, move it to the device and return it. Nothing in the file is run."""
    saved = _read(Path(path))
    networks: Any = model if isinstance(model, tuple) else (model,)
    states = saved if isinstance(saved, tuple | list) else (saved,)
    if len(states) != len(networks) or not all(isinstance(state, dict) for state in states):
        raise UserError(f"{path} does not hold the weights of this script's networks")
    for network, state in zip(networks, states, strict=True):
        network.load_state_dict(_fit(state, network.state_dict(), path))
        network.to(device)
    return model


def _read(path: Path) -> Any:
    if not path.is_file():
        raise UserError(f"there is no model file at {path}")
    try:
        with zipfile.ZipFile(path) as archive:  # torch writes checksums but does not check them
            if member := archive.testzip():
                raise ValueError(f"wrong checksum for {member}")
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # whatever a damaged file makes zipfile or torch raise
        cause = "it holds more than tensors" if "weights_only" in str(error) else one_line(error)
        raise UserError(f"{path} is damaged or is not a model file: {cause}") from error


def _fit(saved: dict[str, Any], own: dict[str, torch.Tensor], path: object) -> dict[str, torch.Tensor]:
    if odd := sorted(map(str, saved.keys() ^ own.keys())):
        raise UserError(f"{path} was not saved by this script's network: only one of them has {odd[0]}")
    for name, value in saved.items():
        shape = tuple(getattr(value, "shape", ()))
        # Some of CleanRL's DDPG files have the action bounds as a row.
        if not isinstance(value, torch.Tensor) or shape not in (own[name].shape, (1, *own[name].shape)):
            raise UserError(
                f"{path} does not fit: its {name} has shape {shape}, and this env needs {tuple(own[name].shape)}; "
                "check --env-id and the flags that it was trained with"
            )
    return {name: value.reshape(own[name].shape) for name, value in saved.items()}
