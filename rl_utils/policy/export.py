"""Writing a policy as one ONNX file, which runs with onnxruntime alone."""

import contextlib
import io
import json
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from rl_utils import inputs, pixels, pomdp, robots
from rl_utils._display.escaping import without_local_paths
from rl_utils._files.atomic import write_bytes
from rl_utils.envs import spaces
from rl_utils.errors import UserError, import_extra, one_line
from rl_utils.evaluation.acting import is_recurrent, networks_of
from rl_utils.observations import BARE_KEY, flatten
from rl_utils.policy import Policy

__all__ = ["export_onnx"]

_VERSION = 1  # of the metadata
_Tensors = dict[str, torch.Tensor]

# What a wrapper does, if that is left to the caller. Any other wrapper's work is done inside the file.
_STACKING = "The stack has the oldest first, and an episode's first observation fills all of it."
_IMAGES = (
    "Each image is (frames, channels, height, width), with its own values in the input's dtype. Each side over "
    "image_size is shrunk to it: uint8 with OpenCV's INTER_AREA, and any other dtype with INTER_NEAREST_EXACT."
)
_LEFT_TO_THE_CALLER = {
    "NamedInputs": f"{_IMAGES} It is then made gray if grayscale is set, with COLOR_RGB2GRAY. Any other part is "
    "flattened to float32, with a Discrete, and each number of a MultiDiscrete, as one-hot. Its last frame_stack "
    f"values are joined. {_STACKING}",
    "Inputs": f"{_IMAGES} Any other part is flattened to float32, and is not stacked. {_STACKING}",
    "Pictures": "Each camera is resized to size x size with OpenCV's INTER_AREA, as uint8 (channels, height, width). "
    "The cameras' channels follow one another, in the order of their names.",
    "FrameStackObservation": "The last stack_size observations are stacked on a new first axis, with the oldest "
    "first. After a reset it is filled as padding_type says.",
    "FlattenObservation": "As gymnasium.spaces.flatten does.",
    "GrayscaleObservation": "As Gymnasium's wrapper of this name does.",
    "ResizeObservation": "Resized to shape, with OpenCV's INTER_AREA.",
}


def export_onnx(policy: Policy, path: str | Path) -> None:
    """Write the policy's deterministic actions, for a batch of any size. docs/deploying.md describes the file."""
    require_exporter()
    graph = _Graph(policy)
    batch = torch.export.Dim("batch")
    examples = tuple(graph.examples.values())
    with torch.no_grad(), _quietly():
        program: Any = torch.onnx.export(
            graph.eval(),
            examples,
            output_names=["action", "next_hidden_state"] if graph.is_recurrent else ["action"],
            dynamic_shapes=(tuple({0: batch} for _ in examples),),
            dynamo=True,
        )
    _name_inputs(program.model, list(graph.examples))
    model = program.model_proto
    for part in (model.graph, *model.graph.node, *model.graph.input, *model.graph.output, *model.graph.value_info):
        del part.metadata_props[:]  # These are tracebacks, with this machine's paths.
    for key, value in _metadata(policy, graph).items():
        strict = json.loads(json.dumps(value), parse_constant=str)  # JSON has no Infinity, so that becomes text.
        model.metadata_props.add(key=key, value=json.dumps(strict))
    try:
        write_bytes(Path(path).expanduser(), model.SerializeToString())
    except OSError as error:
        raise UserError(f"cannot write {path}: {one_line(error)}") from error


def require_exporter() -> None:
    import_extra("onnxscript", "onnx", "--export")


def _name_inputs(model: Any, names: list[str]) -> None:
    """ONNX has one namespace, and a key such as "view" or "action" may be taken. The other value then gives way."""
    from onnx_ir.passes.common import NameFixPass

    for value, name in zip(model.graph.inputs, names, strict=True):
        value.name = name
    NameFixPass()(model)


class _Graph(nn.Module):
    """The script's `act`, between the wrappers that are plain arithmetic. Each input has a row for each env."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.networks = nn.ModuleList(networks_of(policy.model))
        self._policy = policy
        self._wrappers = policy.preprocessing.wrappers  # from the outside in
        self.is_recurrent = is_recurrent(policy.script.act)
        # Observations enter at the outermost wrapper whose work is the caller's.
        self._inside: list[Any] = []
        entry: Any = policy.preprocessing.env
        while isinstance(entry, gym.Wrapper) and type(entry).__name__ not in _LEFT_TO_THE_CALLER:
            self._inside.insert(0, entry)
            entry = entry.env
        normalisers = sum(isinstance(each, gym.wrappers.NormalizeObservation) for each in self._inside)
        if normalisers < len(policy.description.statistics):
            raise UserError("--export can hold only Gymnasium's NormalizeObservation, as make_env's last such wrapper")
        self._is_dict = isinstance(entry.observation_space, gym.spaces.Dict)
        self._parts = flatten(entry.observation_space)
        self.examples = self._examples()

    def _examples(self) -> _Tensors:
        """A batch of two for each input."""
        examples = {}
        for key, space in self._parts.items():
            dtype = np.float32 if space.dtype == np.float64 else space.dtype
            examples[key] = torch.from_numpy(np.zeros((2, *space.shape), dtype))
        for wrapper in self._inside:
            if isinstance(wrapper, inputs.ActionMasks) and self._policy.description.has_action_mask:
                examples[inputs.MASK] = torch.ones(
                    2, int(np.count_nonzero(np.asarray(wrapper.options))), dtype=torch.bool
                )
            if isinstance(wrapper, pomdp.AppendActionAndReward):
                examples |= {"previous_action": torch.zeros(2, dtype=torch.int64)} if wrapper.n_actions else {}
                examples |= {"previous_reward": torch.zeros(2)} if wrapper.n_rewards else {}
        if self.is_recurrent:
            with torch.no_grad():
                examples["hidden_state"] = torch.zeros_like(self._run(examples)[1])
        return examples

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self._run(dict(zip(self.examples, tensors, strict=True)))

    def _run(self, given: _Tensors) -> Any:
        obs: Any = {key: given[key] for key in self._parts} if self._is_dict else given[BARE_KEY]
        for wrapper in self._inside:
            obs = _observation(wrapper, obs, given)
        policy = self._policy
        arguments = policy.model, obs, spaces.from_plain(policy.description.network_action_space), policy.args, None
        if self.is_recurrent:
            actions, hidden_state = policy.script.act(*arguments, hidden_state=given.get("hidden_state"))
        else:
            actions = policy.script.act(*arguments)
        if isinstance(outermost := policy.preprocessing.env.action_space, gym.spaces.Discrete):
            actions = actions + int(outermost.start)  # Networks count from 0.
        for wrapper in self._wrappers:
            actions = _action(wrapper, actions)
        return (actions, hidden_state) if self.is_recurrent else actions


def _constant(values: Any) -> torch.Tensor:
    return torch.tensor(np.asarray(values).clip(-3e38, 3e38), dtype=torch.float32)


def _observation(wrapper: Any, obs: Any, given: _Tensors) -> Any:
    """What the wrapper does to an observation, in torch."""
    if isinstance(wrapper, gym.wrappers.NormalizeObservation):
        return (obs - _constant(wrapper.obs_rms.mean)) / _constant(np.sqrt(wrapper.obs_rms.var + wrapper.epsilon))
    if isinstance(wrapper, pomdp.ScaleByBounds):
        return obs * _constant(wrapper.scale)
    if isinstance(wrapper, pomdp.AppendActionAndReward):
        parts = [obs]
        if wrapper.n_actions:
            parts.append(given["previous_action"][:, None] == wrapper.first_action + torch.arange(wrapper.n_actions))
        if wrapper.n_rewards:
            parts.append(given["previous_reward"][:, None])
        return torch.cat([part.float() for part in parts], dim=1)
    if isinstance(wrapper, inputs.SingleInput):
        return next(iter(obs.values()))
    if isinstance(wrapper, inputs.ActionMasks) and wrapper.options is not None:
        mask = torch.tensor(wrapper.options).expand(next(iter(obs.values())).shape[0], -1, -1)
        if inputs.MASK in given:  # It is flat, so each option of each choice looks its entry up.
            places = (np.cumsum(wrapper.options) - 1).reshape(wrapper.options.shape)
            mask = mask & given[inputs.MASK][:, torch.tensor(places)]
        return obs | {inputs.MASK: mask}
    return obs


def _action(wrapper: Any, actions: torch.Tensor) -> torch.Tensor:
    """What the wrapper does to an action, in torch."""
    space = wrapper.env.action_space
    if isinstance(wrapper, inputs.FlatActions) and not isinstance(space, gym.spaces.Box):
        return (actions + torch.tensor(wrapper.start, dtype=torch.int64)).reshape(-1, *space.shape)
    if isinstance(wrapper, inputs.FlatActions):
        actions = _constant(wrapper.middle) + _constant(wrapper.radius) * actions
    elif isinstance(wrapper, pixels.UnitActions | gym.wrappers.RescaleAction):
        outer: Any = wrapper.action_space
        shares = (actions - _constant(outer.low)) / _constant(outer.high - outer.low)
        actions = _constant(space.low) + shares * _constant(space.high - space.low)
    elif not isinstance(wrapper, robots.Inputs | gym.wrappers.ClipAction):
        return actions
    actions = torch.minimum(
        torch.maximum(actions.reshape(-1, *space.shape), _constant(space.low)), _constant(space.high)
    )
    return actions if space.dtype.kind == "f" else actions.round().long()


def _metadata(policy: Policy, graph: _Graph) -> dict[str, Any]:
    """Each value is stored as JSON."""
    description, args = policy.description, policy.args
    return {
        "format_version": _VERSION,
        "algorithm": args.algorithm,
        "env_id": args.env_id,
        "env_flags": without_local_paths(args.env_settings()),
        "inputs": {
            name: {"shape": ["batch", *example.shape[1:]], "dtype": str(example.dtype).removeprefix("torch.")}
            for name, example in graph.examples.items()
        },
        "observation_space": description.observation_space,
        "left_to_the_caller": [
            {"step": name, **arguments, "how": _LEFT_TO_THE_CALLER[name]}
            for name, arguments in description.wrappers
            if name in _LEFT_TO_THE_CALLER
        ],
        "action_space": description.action_space,
        "action_repeat": policy.preprocessing.action_repeat,
    }


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter reports each of its steps, and warns of torch's own affairs, such as a missing torchvision."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
