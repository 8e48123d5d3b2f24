"""Scripts of the first release hand over `make_env` and `evaluate`, and flags reach both by a match of names."""

import inspect
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym

from rl_utils.flags import RunArgs

_Play = Callable[..., list[float]]


def bind_flags(make_env: Callable[..., gym.Env], args: RunArgs) -> Callable[..., gym.Env]:
    """`make_env`, with each parameter after the first set from the flag of the same name."""
    names = list(inspect.signature(make_env).parameters)[1:]
    return partial(make_env, **{name: getattr(args, name) for name in names if name in vars(args)})


def play_by_name(args: RunArgs, make_env: Callable[..., gym.Env], evaluate: _Play) -> _Play:
    """A `play` in which `evaluate`'s keyword-only parameter `x` receives the flag `--eval-x`, or else `--x`."""

    def play(model_path: Path, **output: Any) -> list[float]:
        # The flags are read now and not earlier, since a script may fill some in from its data.
        options: dict[str, Any] = {"num_envs": args.eval_num_envs, "seed": args.seed}
        for name, parameter in inspect.signature(evaluate).parameters.items():
            flags = [flag for flag in (f"eval_{name}", name) if flag in vars(args)]
            if flags and parameter.kind is parameter.KEYWORD_ONLY:
                options[name] = getattr(args, flags[0])
        return evaluate(model_path, bind_flags(make_env, args), args.env_id, args.eval_episodes, **options | output)

    return play


def env_flags(script: Any) -> set[str]:
    """Such a script lists no `env_flags`: they are the parameters of its `make_env`. Other scripts give none here."""
    if hasattr(script, "make_env") and not hasattr(script, "env_maker"):
        return set(inspect.signature(script.make_env).parameters)
    return set()
