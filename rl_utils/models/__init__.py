"""Model files.

Ours end in `.cleanrl_model` and are CleanRL's: a torch state dict, or a tuple of them, with its parameter names.
Beside the tensors, where `load_state_dict` does not look, they say what the model was trained on.
The Atari policies in Stable-Baselines3's `.zip` files are read too, and get the same names.
"""

import copy
import hashlib
import io
import json
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple, TypeVar

import torch
from torch import nn

from rl_utils._files.atomic import check_version, read_json, write_bytes
from rl_utils._files.kinds import Kind, kind_of
from rl_utils._files.run_folder import MODEL_SUFFIX, best_model
from rl_utils.envs.description import Description
from rl_utils.errors import UserError, notice, one_line
from rl_utils.flags import RunArgs, saved_args, settling
from rl_utils.models._sb3 import read_policy

__all__ = ["SavedModel", "find_model", "load_model", "model_flags", "read_weights", "save_model", "saved_flags"]

_Model = TypeVar("_Model", bound=nn.Module | tuple[nn.Module, ...])
_Args = TypeVar("_Args", bound=RunArgs)
_ABOUT, _ABOUT_VERSION = (
    "cleanrl_compressed",
    1,
)  # the key in a state dict's `_metadata`, and the version of its content
_FORMATS = "a model is a PyTorch state dict, such as a .cleanrl_model file, or an SB3 .zip"


class SavedModel(NamedTuple):
    """A model's file, the flags that were saved beside it, and whose it is."""

    path: Path
    flags: dict[
        str, Any
    ]  # from the `args.json` of the run that saved it, or else from the file; empty if neither tells
    downloaded: bool

    @property
    def digest(self) -> str:
        """A short hash of the file, by which a recording names its expert."""
        return hashlib.sha256(self.path.read_bytes()).hexdigest()[:12]

    @property
    def origin(self) -> Literal["own", "sb3", "unknown"]:
        """Who saved it: one of our runs, Stable-Baselines3, or anyone, as with a bare file from CleanRL."""
        if _is_sb3_model(self.path):
            return "sb3"
        return "own" if self.flags else "unknown"


def find_model(source: str | PathLike[str]) -> SavedModel:
    """The model that a user means by a file, a folder (its best model, else its latest) or a Hub repo id."""
    path = Path(source).expanduser()
    if source and not path.exists() and Path(f"{path}.zip").is_file():  # SB3's `save` and `load` add the suffix too
        path = Path(f"{path}.zip")
    downloaded = isinstance(source, str) and _is_repo_id(source)
    if downloaded:
        from rl_utils import huggingface

        path = huggingface.pull_from_hub(str(source))
    elif not (source and path.exists()):
        raise UserError(f"{str(source)!r} is not a model file, a run folder or a Hub repo id (owner/name)")
    elif path.is_dir():
        path = _model_in(path)
    # An SB3 model has flags of ours only where we pushed it. In a run folder, they would be another model's.
    has_flags = downloaded or not _is_sb3_model(path)
    flags = _flags_beside(path) if has_flags else {}
    return SavedModel(path, flags or _about(path).get("flags", {}), downloaded)


def model_flags(args_class: type[_Args], model_path: str | PathLike[str], args: _Args | None, **given: Any) -> _Args:
    """For a script's `evaluate`: `args`, or without them the flags that the model was trained with.

    A value in `given` replaces its flag's, unless it is None.
    """
    if args is None:
        args = args_class()
        saved = find_model(Path(model_path)).flags if Path(model_path).expanduser().is_file() else {}
        if saved.get("algorithm") == args.algorithm:
            settling.for_evaluation(args, saved, Path(model_path))
    args = copy.copy(args)
    vars(args).update({name: value for name, value in given.items() if value is not None})
    return args


def read_description(path: str | PathLike[str]) -> Description | None:
    """What a model was trained on. A foreign file does not tell, and nor does one from release 0.4 or before."""
    plain = _about(Path(path).expanduser()).get("description")
    return None if plain is None else Description(**plain)


def _about(path: Path) -> dict[str, Any]:
    saved = None if _is_sb3_model(path) else read_weights(path)
    first = saved[0] if isinstance(saved, tuple | list) and saved else saved
    text = getattr(first, "_metadata", {}).get(_ABOUT, {}).get("json")
    if text is None:
        return {}
    about = json.loads(text)
    check_version(path, about.get("version"), _ABOUT_VERSION)
    return about


def saved_flags(model_path: str | PathLike[str], names: Iterable[str]) -> dict[str, Any]:
    """Those of these flags that the run which saved a model file had. A bare file has none."""
    path = Path(model_path).expanduser()
    flags = find_model(path).flags if path.is_file() else {}
    return {name: flags[name] for name in names if name in flags}


def _is_sb3_model(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return kind_of(file) == Kind.SB3_MODEL
    except (OSError, zipfile.BadZipFile):  # reading the weights will report these
        return False


def _is_repo_id(source: str) -> bool:
    """A mistyped path such as `runs/x` must not be sent to the Hub, so an owner that is a folder here is no owner."""
    if not re.fullmatch(r"[\w-][\w.-]*/\w[\w.-]*", source) or source.endswith((MODEL_SUFFIX, ".zip")):
        return False
    return not source.startswith("runs/") and not Path(source).parent.exists()


def _model_in(folder: Path) -> Path:
    sb3_models = [] if any(folder.glob("*" + MODEL_SUFFIX)) else list(filter(_is_sb3_model, folder.glob("*.zip")))
    if not sb3_models:
        return best_model(folder)
    if folder / "best_model.zip" in sb3_models:  # the name that SB3's EvalCallback gives it
        return folder / "best_model.zip"
    if len(sb3_models) > 1:
        raise UserError(f"{folder} holds several SB3 models: name one")
    return sb3_models[0]


def _flags_beside(model: Path) -> dict[str, Any]:
    """`args.json` is a common name, so the one beside a model need not be ours."""
    file = model.parent / saved_args.FILE
    if not file.is_file():
        return {}
    if not read_json(file).keys() & {"format_version", "script"}:
        notice(f"{file} was written by another program, and is ignored")
        return {}
    return saved_args.read(model.parent)


def save_model(
    model: nn.Module | tuple[nn.Module, ...],
    path: str | PathLike[str],
    flags: dict[str, Any] | None = None,
    description: Description | None = None,
) -> None:
    """Save the weights of a network, or of a tuple of networks, atomically and on the CPU.

    A run also gives the flags that are needed to use them, and the description of its env.
    """

    def weights(network: nn.Module) -> Any:
        return OrderedDict((name, value.cpu().contiguous()) for name, value in network.state_dict().items())

    states = [weights(network) for network in (model if isinstance(model, tuple) else (model,))]
    about = {"version": _ABOUT_VERSION, "flags": flags or {}, "description": description and description.plain()}
    states[0]._metadata = {_ABOUT: {"json": json.dumps(about, default=str)}}
    content = io.BytesIO()  # torch.save reports a full disk as an obscure RuntimeError
    torch.save(tuple(states) if isinstance(model, tuple) else states[0], content)
    write_bytes(Path(path), content.getvalue())


def load_model(model: _Model, path: str | PathLike[str], device: torch.device | str = "cpu") -> _Model:
    """Load a file's weights into `model`, move it to the device and return it. Nothing in the file is run."""
    saved = read_weights(path)
    networks: Any = model if isinstance(model, tuple) else (model,)
    states = saved if isinstance(saved, tuple | list) else (saved,)
    if not all(isinstance(state, dict) for state in states):
        raise UserError(f"{path} does not hold the weights of this script's networks: it has no state dict")
    if len(states) != len(networks):
        raise UserError(
            f"{path} does not hold the weights of this script's networks: it has {len(states)}, not {len(networks)}"
        )
    # Check every network before changing any.
    fitted = [_fit(state, network, path) for network, state in zip(networks, states, strict=True)]
    for network, state in zip(networks, fitted, strict=True):
        network.load_state_dict(state)
        network.to(device)
    return model


def read_weights(path: str | PathLike[str]) -> Any:
    """A model file's state dict, or its tuple of them, on the CPU. Nothing in the file is run."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise UserError(f"there is no model file at {path}")
    try:
        return _read_by_kind(path)
    except UserError:
        raise
    except pickle.UnpicklingError as error:
        raise UserError(f"{path} cannot be loaded safely: it holds more than tensors. Save the state dict") from error
    except PermissionError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except MemoryError:
        raise UserError(f"{path} is too large for this machine's memory") from None
    except Exception as error:  # whatever a damaged file makes zipfile, json or torch raise
        raise UserError(f"{path} is damaged or incomplete: {one_line(error)}") from error


def _read_by_kind(path: Path) -> Any:
    with path.open("rb") as file:
        kind = kind_of(file)
    if kind == Kind.SB3_MODEL:
        return read_policy(path, _load_tensors)
    if kind == Kind.TORCH:
        with zipfile.ZipFile(path) as archive:  # torch writes checksums but does not check them
            if member := archive.testzip():
                raise ValueError(f"wrong checksum for {member}")
            if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                raise UserError(f"{path} is a TorchScript program; {_FORMATS}")
    elif kind != Kind.OLD_TORCH:
        raise UserError(f"{path} is not a model file that can be read: it is {kind}; {_FORMATS}")
    return _load_tensors(path)


def _load_tensors(file: Path | IO[bytes]) -> Any:
    """A state dict or a tuple of them, on the CPU. Nothing in the file is run."""
    return _renamed(torch.load(file, map_location="cpu", weights_only=True))


def _renamed(saved: Any) -> Any:
    if isinstance(saved, tuple | list):
        return type(saved)(map(_renamed, saved))
    if isinstance(saved, dict):
        renamed = copy.copy(saved)  # This keeps the `_metadata`.
        renamed.clear()
        renamed.update({_plain_name(name): value for name, value in saved.items()})
        return renamed
    return saved


def _plain_name(name: Any) -> Any:
    """The name that a layer had before any `torch.compile`."""
    return name.replace("_orig_mod.", "") if isinstance(name, str) else name


def _fit(saved: dict[str, Any], network: nn.Module, path: object) -> dict[str, torch.Tensor]:
    """The saved weights, in the shapes of the network's own. The first layer that does not fit is an error."""
    own = network.state_dict()
    own_names = {_plain_name(name): name for name in own}  # The network may have been compiled too.
    # CleanRL also saves what is not learned: constants that our networks make themselves, and the last noise drawn.
    not_learned = {_plain_name(name) for name, _ in network.named_buffers()}
    not_learned |= {name.removesuffix("mu") + "epsilon" for name in own_names if name.endswith("_mu")}
    not_learned -= own_names.keys()
    saved = {own_names.get(name, name): value for name, value in saved.items() if name not in not_learned}
    if differing := [name for name in (*own, *saved) if name not in own or name not in saved]:
        name = differing[0]
        in_file, in_network = (_describe(state, name) for state in (saved, own))
        raise UserError(
            f"{path} was not saved by this script's network: {name} {in_file} in the file, and {in_network} here"
        )
    for name, needed in own.items():
        value = saved[name]
        # A leading axis of length 1 changes no value. CleanRL has one where it takes constants from a vector env.
        if not isinstance(value, torch.Tensor) or value.shape not in (needed.shape, (1, *needed.shape)):
            raise UserError(
                f"{path} does not fit: its {name} {_describe(saved, name)}, and this env needs {tuple(needed.shape)}; "
                "check --env-id and the flags that it was trained with"
            )
    return {name: saved[name].reshape(needed.shape) for name, needed in own.items()}


def _describe(state: dict[str, Any], name: str) -> str:
    if name not in state:
        return "is absent"
    return f"has shape {tuple(state[name].shape)}" if isinstance(state[name], torch.Tensor) else "is not a tensor"
