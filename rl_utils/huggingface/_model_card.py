"""The README of a model on the Hub. Whatever a user typed appears only inside code spans and blocks."""

import re
import shlex
from typing import Any

import numpy as np

from rl_utils._flag_types import flag_name
from rl_utils._storage import saved_args
from rl_utils.flags import RunArgs

# About one invocation or account rather than the experiment.
_UNLISTED = re.compile(rf"{'|'.join(saved_args.ACTIONS)}|(hf|wandb)_.*|save_model|checkpoint_frequency")


def _ticks(text: str, fewest: int) -> str:
    return "`" * max([fewest, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(value: object) -> str:
    text = " ".join(str(value).split()).replace("|", "\\|")  # a line break or a bar would end the table's cell
    return f"{_ticks(text, 1)} {text} {_ticks(text, 1)}" if "`" in text or not text else f"`{text}`"


def _block(*commands: list[str]) -> str:
    text = "\n".join(map(shlex.join, commands))
    return f"{_ticks(text, 3)}bash\n{text}\n{_ticks(text, 3)}"


def _as_arguments(name: str, value: Any, args: Any) -> list[str]:
    if not isinstance(value, bool):
        return [flag_name(name), *map(str, value if isinstance(value, list | tuple) else [value])]
    if isinstance(args, RunArgs) and saved_args.default(args, name) is None:
        return [flag_name(name), str(value)]
    return [flag_name(name if value else f"no_{name}")]


def render(hub: Any, args: Any, scores: list[float], repo_id: str, algorithm: str, script: str | None) -> str:
    mean, spread = float(np.mean(scores)), float(np.std(scores))  # NumPy numbers would become Python-tagged YAML
    env_id = str(args.env_id)
    result = hub.EvalResult(
        task_type="reinforcement-learning",
        task_name="reinforcement-learning",
        dataset_type=env_id,
        dataset_name=env_id,
        metric_type="mean_reward",
        metric_name="mean_reward",
        metric_value=f"{mean:.2f} +/- {spread:.2f}",
    )
    metadata = hub.ModelCardData(
        library_name="cleanrl-compressed",
        pipeline_tag="reinforcement-learning",
        tags=[env_id, "reinforcement-learning", "deep-reinforcement-learning", "custom-implementation"],
        model_name=algorithm,
        eval_results=[result],
    )
    flags = {name: value for name, value in saved_args.values(args).items() if not _UNLISTED.fullmatch(name)}
    sections = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {_code(algorithm)} playing {_code(env_id)}",
        f"Mean return **{mean:.2f} +/- {spread:.2f}** (standard deviation) over {len(scores)} games.",
    ]
    if script:
        changed = {
            name: value
            for name, value in flags.items()
            if not isinstance(args, RunArgs) or name in ("env_id", "seed") or value != saved_args.default(args, name)
        }
        training = [word for name, value in changed.items() for word in _as_arguments(name, value, args)]
        sections += [
            "## Play it",
            "Install cleanrl-compressed with its `hub` extra. The first command downloads the script that trained "
            "this model: read it before you run it.",
            _block(["hf", "download", repo_id, script, "--local-dir", "."], ["python", script, "--evaluate", repo_id]),
            "## Train it again",
            _block(["python", script, *training]),
        ]
    rows = "\n".join(f"| {_code(name)} | {_code(value)} |" for name, value in flags.items())
    return "\n\n".join([*sections, "## Hyperparameters", f"| Flag | Value |\n|---|---|\n{rows}\n"])
