"""What scripts and runs from the first release rely on. Only this module knows names from particular scripts.

Those scripts hand `make_env` and `evaluate` to `Run` and to `cli.main`, flags reach both functions by a match
of names, and the training loop is a generator. Users keep copies of them, so all of that stays.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym

from rl_utils.errors import notice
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


def loop(run: Any, args: RunArgs, play: _Play, state: dict[str, Any], model: Any, envs: Any) -> Iterator[range]:
    """`Run.loop`."""
    run.resume(state, model=model, envs=envs, buffer=state.get("buffer"))
    if not run.finished and getattr(args, "learning_starts", 0) >= args.schedule()[0]:
        notice("warning: --learning-starts is not below --total-timesteps, so this run will make no update")
    while True:
        if run.evaluation_due:
            with run.evaluating() as (model_path, output):
                run.record(play(model_path, **output))
        if run.checkpoint_due:
            run.save()
        if run.done:
            return
        yield run.steps
        run.advance()


def library_frames(args: RunArgs) -> dict[str, str]:
    """`RunArgs.library_frames`, for a script that does not declare it."""
    return {"CleanRL": "cleanrl_frames"} if hasattr(args, "cleanrl_frames") else {}


def warn_of_corrections(saved_flags: dict[str, Any]) -> None:
    """Say so if a run was saved with a flag whose result has been corrected since."""
    if saved_flags.get("cleanrl_frames") and "written_by" not in saved_flags:
        notice(
            "warning: this run was trained when --cleanrl-frames used other gray weights than CleanRL's. "
            "It now gets CleanRL's real frames, whose pixels differ, so it may score less until it has trained on them"
        )
