"""Reading a run of CleanRL's, which is only a TensorBoard event file, as if it were one of ours."""

import ast
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from rl_utils._files import events
from rl_utils._files.run_folder import EVENTS
from rl_utils.errors import UserError, one_line

TRAINING_SCORE = "cleanrl_last_episodes"
"""A setting of a run that was not evaluated: how many training episodes a score is the mean of."""

_LAST_EPISODES = 100  # as in CleanRL's published results
_CURVE_POINTS = 20


def read(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """What `args.json` and `status.json` would hold."""
    flags: dict[str, Any] = {}
    scalars: dict[str, list[tuple[int, float]]] = defaultdict(list)
    files = sorted(folder.glob(EVENTS))
    for path in files:
        for event in _events(path):
            for value in event.summary.value:
                if value.tag == "hyperparameters/text_summary" and value.tensor.string_val:
                    flags = _table(value.tensor.string_val[0].decode(errors="replace"))
                elif value.tag in ("charts/episodic_return", "charts/SPS", "eval/episodic_return"):
                    scalars[value.tag].append((event.step, value.simple_value))
    if not ({"exp_name", "env_id", "seed"} <= flags.keys() and isinstance(flags.get("total_timesteps"), int)):
        raise UserError("it has TensorBoard events, but neither our args.json nor CleanRL's table of hyperparameters")

    total = flags["total_timesteps"]
    evaluation = [score for _, score in scalars.pop("eval/episodic_return", [])]  # logged with --save-model
    curve = _curve(np.array(scalars["charts/episodic_return"]).reshape(-1, 2), total)
    if evaluation:
        curve[total] = float(np.mean(evaluation))
    # Nothing marks a run's end. One that finished is no further from it than from one of its entries to the next.
    steps = [sorted(step for step, _ in points) for points in scalars.values() if points]
    reached = max((each[-1] for each in steps), default=0)
    longest_gap = max((np.diff(each, prepend=0).max() for each in steps if len(each) > 1), default=0)
    finished = bool(evaluation or total - reached <= longest_gap)

    flags |= {"algorithm": f"CleanRL {flags['exp_name']}", "script": None}
    flags[TRAINING_SCORE] = None if evaluation else _LAST_EPISODES
    status = {"id": files[-1].name, "step": total if finished else reached, "total": total, "finished": finished}
    return flags, status | {"evaluations": list(curve.items())}


def _curve(episodes: np.ndarray, total: int) -> dict[int, float]:
    """The mean of the latest episodes at evenly spaced steps, which all seeds share. A row is a step and a score."""
    curve = {}
    for point in range(1, _CURVE_POINTS + 1):
        step = total * point // _CURVE_POINTS
        scores = episodes[episodes[:, 0] <= step, 1] if step < total else episodes[:, 1]
        if len(scores):
            curve[step] = float(scores[-_LAST_EPISODES:].mean())
    return curve


def _events(path: Path) -> Iterator[Any]:
    try:
        yield from (event for event, _ in events.records(path.read_bytes()))
    except (OSError, DecodeError) as error:
        raise UserError(f"{path.name}: {one_line(error)}") from error


def _table(text: str) -> dict[str, Any]:
    """The rows `|name|value|` under a header of two lines."""
    flags = {}
    for line in text.splitlines()[2:]:
        name, _, value = line.removeprefix("|").removesuffix("|").partition("|")
        try:
            flags[name] = value if name == "exp_name" else ast.literal_eval(value)
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            flags[name] = value
    return flags
