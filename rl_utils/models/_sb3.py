"""Reading the Atari policies in Stable-Baselines3's `.zip` files, without SB3.

A zip holds the policy's state dict as `policy.pth`, and the algorithm's attributes as JSON in `data`. An attribute
that JSON cannot hold is pickled, with its fields printed beside the pickle. None of these is unpickled here.
"""

import base64
import io
import json
import pickletools
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from rl_utils.errors import UserError

_MAX_MEMBER_BYTES = 2**30  # an Atari policy takes 14 MB
_SUPPORTED = "only the CnnPolicy of SB3's DQN and PPO, with its default layers, can be read"

# SB3's name for each layer, and CleanRL's. Both libraries build the network of Mnih et al. (2015).
_NATURE_CNN = {"cnn.0": "network.0", "cnn.2": "network.2", "cnn.4": "network.4", "linear.0": "network.7"}
_LAYERS = {
    "stable_baselines3.dqn.policies.CnnPolicy": {
        **{f"q_net.features_extractor.{theirs}": ours for theirs, ours in _NATURE_CNN.items()},
        "q_net.q_net.0": "network.9",
    },
    "stable_baselines3.common.policies.ActorCriticCnnPolicy": {
        **{f"features_extractor.{theirs}": ours for theirs, ours in _NATURE_CNN.items()},
        "action_net": "actor",
        "value_net": "critic",
    },
}
# DQN's target network, and two more names for the one feature extractor that PPO's heads share.
_UNUSED = ("q_net_target.", "pi_features_extractor.", "vf_features_extractor.")
# These `policy_kwargs` change what a policy computes, and may leave the names and shapes of its weights alone.
_DEFAULT_OPTIONS = {
    "features_extractor_class": "<class 'stable_baselines3.common.torch_layers.NatureCNN'>",
    "normalize_images": "True",
    "share_features_extractor": "True",
}


def read_policy(path: Path, load_tensors: Callable[[io.BytesIO], Any]) -> dict[str, torch.Tensor]:
    """The policy's weights under CleanRL's names. A policy that computes anything else is refused."""
    with zipfile.ZipFile(path) as archive:
        if max(archive.getinfo(name).file_size for name in ("data", "policy.pth")) > _MAX_MEMBER_BYTES:
            raise UserError(f"{path} is an SB3 model of over 1 GiB: {_SUPPORTED}")
        attributes = json.loads(archive.read("data"))
        policy = _class_name(attributes["policy_class"])
        if policy not in _LAYERS:
            raise UserError(f"{path} holds an SB3 {policy}: {_SUPPORTED}")
        _check_settings(path, attributes)
        saved = load_tensors(io.BytesIO(archive.read("policy.pth")))

    weights = {}
    for name, value in saved.items():
        layer, _, parameter = name.rpartition(".")
        if layer in _LAYERS[policy]:
            weights[f"{_LAYERS[policy][layer]}.{parameter}"] = value
        elif not name.startswith(_UNUSED):
            raise UserError(f"{path} holds an SB3 policy with the extra layer {layer or name} (net_arch): {_SUPPORTED}")
    return weights


def _class_name(attribute: dict[str, Any]) -> str:
    """SB3 prints a class's module but not its name, which is the first capitalised word in its pickle."""
    instructions = pickletools.genops(base64.b64decode(attribute[":serialized:"]))  # this lists them, and runs none
    words = (word for _, argument, _ in instructions if isinstance(argument, str) for word in argument.split())
    name = next((word for word in words if word[0].isupper() and word != "ABCMeta"), "policy")
    return f"{attribute.get('__module__')}.{name}"


def _check_settings(path: Path, attributes: dict[str, Any]) -> None:
    options = attributes.get("policy_kwargs") or {}
    for name, default in _DEFAULT_OPTIONS.items():
        if str(options.get(name, default)) != default:
            raise UserError(f"{path} holds an SB3 policy with {name}={options[name]}: {_SUPPORTED}")
    action_space = attributes["action_space"][":type:"]
    if not action_space.endswith(".Discrete'>"):
        raise UserError(f"{path} holds an SB3 policy whose actions are {action_space}, not Discrete: {_SUPPORTED}")
