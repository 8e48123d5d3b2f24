"""Making an env with a script's `make_env`."""

import difflib
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from rl_utils.errors import UserError, import_extra, one_line


def build_env(make_env: Callable[..., gym.Env], env_id: str, **options: Any) -> gym.Env:
    """Call a script's `make_env`, with errors that name the cause and with scores in `info["episode"]`."""
    if "mujoco" in str(getattr(gym.registry.get(env_id), "entry_point", "")):
        import_extra("mujoco", "mujoco", env_id)
    try:
        env = make_env(env_id, **options)
    except (gym.error.Error, ImportError) as error:
        if env_id in gym.registry or ":" in env_id:
            raise UserError(f"cannot make {env_id}: {one_line(error)}") from error
        close = difflib.get_close_matches(env_id, list(gym.registry), n=2)
        hint = f" (did you mean {' or '.join(close)}?)" if close else ""
        raise UserError(f"--env-id {env_id!r} is unknown{hint}; gymnasium.pprint_registry() lists the ids") from error
    return env if env.has_wrapper_attr("episode_returns") else gym.wrappers.RecordEpisodeStatistics(env)
