"""Making the env that an id names, with the user's keyword arguments."""

import importlib
import os
import sys
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from rl_utils.errors import UserError, one_line

__all__ = ["make"]


def make(env_id: str, render_mode: str | None = None, env_kwargs: dict[str, Any] | None = None) -> gym.Env:
    """`gym.make`, for an id such as `CartPole-v1` or `module:Env-v0`, or for a class such as `module:MyEnv`."""
    if ":" in env_id and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # `python -m` would find the user's module there, so a script should too.
    keywords = dict(env_kwargs or {})
    if render_mode is not None:  # An env that cannot render may not accept the argument at all.
        keywords["render_mode"] = render_mode
    try:
        return gym.make(_class_spec(env_id) or env_id, **keywords)
    except TypeError as error:
        for name in env_kwargs or ():
            if f"unexpected keyword argument '{name}'" in str(error):
                raise UserError(f"--env-kwargs: {env_id} takes no argument {name}") from error
        if "required positional argument" in str(error) and "__init__" in str(error):
            cause = one_line(error).partition(" was raised from")[0]
            raise UserError(f"{env_id} needs --env-kwargs: {cause}") from error
        raise


def _class_spec(env_id: str) -> EnvSpec | None:
    """The spec of an env class that was never registered, or None if the id names no such class."""
    module_name, colon, name = env_id.partition(":")
    if not (colon and module_name and name.isidentifier()):
        return None
    env_class = getattr(importlib.import_module(module_name), name, None)
    if name in gym.registry or not (isinstance(env_class, type) and issubclass(env_class, gym.Env)):
        return None
    return EnvSpec(name, entry_point=env_id)
