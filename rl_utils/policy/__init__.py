"""A trained model as a function from one observation to one action, for a loop of your own or for a robot."""

import dataclasses
import importlib
import sys
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from rl_utils.envs import description, normalisers, rendering, spaces
from rl_utils.envs.description import Description
from rl_utils.envs.guard import build_env
from rl_utils.envs.workers import batch
from rl_utils.errors import UserError
from rl_utils.evaluation import policy_stream
from rl_utils.evaluation.acting import Actor, networks_of
from rl_utils.flags import settling
from rl_utils.flags.hints import check_values
from rl_utils.hardware import fastest_layout
from rl_utils.models import SavedModel, find_model, load_model, read_description
from rl_utils.policy._evaluation_env import EvaluationEnv
from rl_utils.policy._preprocessing import Preprocessing
from rl_utils.scripts import import_file, is_installed

__all__ = ["Policy", "load_policy"]


def load_policy(
    source: str | PathLike[str],
    device: torch.device | str = "cpu",
    *,
    deterministic: bool = False,
    script: Any = None,
    seed: int | None = None,
    rename: Sequence[str] = (),
) -> "Policy":
    """The policy of a run folder (its best model, else its latest), a model file or a Hub repo id.

    deterministic: turn off any sampling that evaluations do, such as PPO's, or DQN's few random actions.
    script: for a model of your own script, that script's path or module. No code in the folder or the repo is run.
    seed: for that sampling and for `make_env`'s episodes. By default it is the run's, as with --evaluate.
    rename: for a robot's model, words such as "observation.state=agent_pos", which give a key of the model's your name.
    """
    model = find_model(source)
    if not model.flags:
        raise UserError(f"{source} does not say which script and flags made it, so only --evaluate can use it")
    module = _find_script(script, str(model.flags.get("script")))
    _check_names(module)
    args = module.Args()
    settling.for_evaluation(args, model.flags, model.path)  # Only `make_env` would import what the env id names.
    args.seed = args.seed if seed is None else seed
    if rename:
        if not hasattr(args, "rename"):
            raise UserError(f"{args.algorithm} has no --rename: give the observation's keys the model's names")
        args.rename = tuple(rename)
    check_values(args)
    policy = Policy(module, args, model, device, deterministic)
    for word in rename:
        if word.partition("=")[2] not in policy.preprocessing.parts:
            raise UserError(f"cannot rename {word}: the model's keys are {', '.join(policy.preprocessing.parts)}")
    return policy


def _find_script(given: Any, saved_name: str) -> Any:
    """The script that the user gave, or else the installed one of that name. The run's own copy is never run."""
    if given is None:
        if not is_installed(saved_name):
            raise UserError(
                f"this model was trained by {saved_name}, which is not one of ours. "
                "If you trust that script, give its path as script="
            )
        given = f"cleanrl_compressed.{saved_name.removesuffix('.py')}"
    if isinstance(given, PathLike) or (isinstance(given, str) and given.endswith(".py")):
        path = Path(given).expanduser().resolve()
        if str(path.parent) not in sys.path:  # As when it is run, it may import the files beside it.
            sys.path.append(str(path.parent))
        return import_file(path)
    return importlib.import_module(given) if isinstance(given, str) else given


def _check_names(script: Any) -> None:
    if missing := [name for name in ("Args", "make_model", "act") if not hasattr(script, name)]:
        raise UserError(
            f"{getattr(script, '__file__', 'the script')} has no {' and no '.join(missing)}, which a policy needs: "
            "docs/new-algorithm.md shows how to write them"
        )


@dataclasses.dataclass
class _Spaces:
    """Stands in for the envs from which a script builds its networks."""

    single_observation_space: gym.Space
    single_action_space: gym.Space


class Policy:
    """What `load_policy` gives. It resizes, stacks and normalises as training did, and keeps any hidden state.

    ```python
    policy.reset()                # at the start of each episode
    action = policy(observation)  # one observation, with no batch axis
    ```
    """

    def __init__(
        self, script: Any, args: Any, model: SavedModel, device: torch.device | str, deterministic: bool = False
    ) -> None:
        _check_names(script)
        self.script, self.args = script, args
        self._is_downloaded = model.downloaded
        self.description: Description = read_description(model.path) or self._describe_env()
        self.description = self.description.renamed(args.match_keys(model))
        self.observation_space = spaces.from_plain(self.description.observation_space)
        """What a call takes: the bare env's observation, or on Atari what the script's `make_env` gives."""
        self.action_space = spaces.from_plain(self.description.action_space)
        """What a call gives, in the env's own units."""
        self._inputs = spaces.from_plain(self.description.network_observation_space)
        self._outputs = spaces.from_plain(self.description.network_action_space)
        with torch.random.fork_rng(devices=[]):  # New layers draw weights, which is none of the caller's business.
            self.model = load_model(script.make_model(_Spaces(self._inputs, self._outputs), args), model.path)
        """The script's networks, in eval mode."""
        for network in networks_of(self.model):
            fastest_layout(network, device).eval()
        self.preprocessing = Preprocessing(self.description)
        self._actor = Actor(script.act, self.model, self._outputs, args)
        self._rng = None if deterministic else policy_stream(args.seed)
        self._env: EvaluationEnv | None = None
        self.reset()

    def reset(self) -> None:
        """Forget the stack of frames and the hidden state. Call this at the start of each episode."""
        self.preprocessing.reset()
        self._episode_starts = np.ones(1, bool)

    def __call__(self, observation: Any, *, reward: float | None = None, action_mask: Any = None) -> Any:
        """The action for one observation.

        A model that was trained with `info["action_mask"]` needs that mask, and one that sees the previous reward, as
        recurrent SAC does, needs that reward. For the observation that `make_env`'s env last gave, both are known.
        """
        if self._env is not None and observation is self._env.observation:
            reward = self._env.reward if reward is None else reward
            action_mask = self._env.action_mask if action_mask is None else action_mask
        return self.preprocessing.act(self._act, observation, reward, action_mask)

    def make_env(self, render_mode: str | None = None, env_id: str | None = None) -> gym.Env:
        """The env that the model was trained on, as this policy takes it. Its rewards add up to --evaluate's returns.

        Resets with no seed give --evaluate's episodes, in their order. On Atari an episode is a whole game.
        `env_id` replaces the model's. An id from the Hub that would import a module must be given so.
        """
        env = self._build_env(render_mode, env_id)
        try:
            self.description.check_against(description.of_env(env), "the env", needs_its_wrappers=True)
            self._env = EvaluationEnv(env, self.description, self.args.seed)
        except BaseException:
            rendering.close(env)
            raise
        return self._env

    def _act(self, inputs: Any) -> np.ndarray:
        actions = self._actor(batch(self._inputs, [inputs]), self._episode_starts, self._rng)
        self._episode_starts = np.zeros(1, bool)
        return actions[0]

    def _build_env(self, render_mode: str | None = None, env_id: str | None = None) -> gym.Env:
        if env_id is None and not self.args.env_id:
            raise UserError("this model was trained on a dataset, with no env: give make_env an env_id")
        if env_id is None and self._is_downloaded and ":" in self.args.env_id:
            raise UserError(f"the env id {self.args.env_id!r} imports a module: give it to make_env if you trust it")
        make_env = self.script.env_maker(self.args) if hasattr(self.script, "env_maker") else self.script.make_env
        options = {} if render_mode is None else {"render_mode": render_mode}
        return build_env(make_env, env_id or self.args.env_id, **options)

    def _describe_env(self) -> Description:
        """A model from release 0.4 or before has no description, so its env is made once to get one."""
        if not self.args.env_id:
            raise UserError(
                "this model has neither a description nor an env, so its inputs are unknown. To get a file that knows "
                "them, train it for one more update: --init-model MODEL --dataset DATA --cloning-steps 1"
            )
        env = self._build_env()
        try:
            if normalisers.statistics_of(env):
                raise UserError("this model has no statistics for its NormalizeObservation: resume its run for a step")
            return description.of_env(env)
        finally:
            rendering.close(env)
