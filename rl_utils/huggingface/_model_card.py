"""The README of a model on the Hub. Whatever a user typed appears only inside code spans and blocks."""

import re
import shlex
from collections.abc import Sequence
from typing import Any

import numpy as np

from rl_utils.flags import RunArgs, saved_args
from rl_utils.flags.hints import flag_name
from rl_utils.flags.keywords import format_keywords
from rl_utils.scripts import is_installed

# These flags are about one invocation or account, rather than the experiment.
_UNLISTED = re.compile(
    "|".join([*saved_args.ACTIONS, "hf_.*", "wandb_.*", "save_model", "checkpoint_frequency", "compile", "cudagraphs"])
)


def render(
    hub: Any,
    args: Any,
    flags: dict[str, Any],
    scores: Sequence[float],
    repo_id: str,
    algorithm: str,
    script: str | None,
    *,
    modules: Sequence[str],
    bare: bool,
    metadata: dict[str, Any],
) -> str:
    """The card's text.

    flags: those of `args` that the card may claim.
    modules: the user's own modules that the script imports.
    bare: whether the model came with no run folder, so that its training is unknown.
    metadata: the front matter of the card that this one replaces. What we do not set, such as a licence, is kept.
    """
    score = f"{np.mean(scores):.2f} +/- {np.std(scores):.2f}"
    metrics = {"mean_reward": score}
    headline = f"Mean return **{score}** (standard deviation) over {len(scores)} episodes."
    if (success_rate := getattr(scores, "success_rate", None)) is not None:
        metrics["success_rate"] = f"{success_rate:.2f}"
        headline += f" Success rate **{success_rate:.0%}**."
    env_id = str(args.env_id)
    env_kwargs = flags.get("env_kwargs")
    keywords = format_keywords(env_kwargs) if isinstance(env_kwargs, dict) else []
    env = f"{env_id} {shlex.join(keywords)}" if keywords else env_id
    listed = {name: value for name, value in flags.items() if not _UNLISTED.fullmatch(name)}
    sections = [
        _front_matter(hub, env_id, env, algorithm, metrics, metadata),
        f"# {_code(algorithm)} on {_code(env)}",
        headline,
    ]
    if bare:
        sections.append("This model was pushed without a run folder, so how it was trained is not recorded.")

    if script:
        download = ["hf", "download", repo_id, script, "--local-dir", "."]
        evaluate = ["python", script, "--evaluate", repo_id]
        if ":" in env_id:  # Such an id imports a module, so it is never taken from a download.
            evaluate += ["--env-id", env_id]
        if keywords:
            evaluate += ["--env-kwargs", *keywords]
        if bare:
            # The seed chose the episodes. Among the flags, it would be mistaken for the seed of the training.
            evaluate += ["--seed", str(args.seed)]
        sections += [
            "## Evaluate it",
            "Install cleanrl-compressed with its `hub` extra. The first command downloads the script that "
            f"{'evaluated' if bare else 'trained'} this model: read it before you run it.",
            _block(download, evaluate),
        ]
    if script and not bare:
        sections += _deploying(repo_id, script, env_id)
    if script and modules:
        names = ", ".join(map(_code, modules))
        sections.append(f"The run also used these modules of its author's, which are not in this repo: {names}.")
    if script and not bare:
        sections += ["## Train it again", _block(["python", script, *_training_arguments(args, listed)])]

    rows = [f"| {_code(name)} | {_code(value)} |" for name, value in listed.items()]
    sections.append("## Evaluation settings" if bare else "## Hyperparameters")
    sections.append("\n".join(["| Flag | Value |", "|---|---|", *rows]))
    return "\n\n".join(sections) + "\n"


def _deploying(repo_id: str, script: str, env_id: str) -> list[str]:
    arguments = repr(repo_id) if is_installed(script) else f"{repo_id!r}, script={script!r}"
    in_python = [
        "from rl_utils.policy import load_policy",
        "",
        f"policy = load_policy({arguments})",
        f"env = policy.make_env(env_id={env_id!r})" if ":" in env_id else "env = policy.make_env()",
        "observation, _ = env.reset()",
        "policy.reset()  # at the start of each episode",
        "action = policy(observation)",
    ]
    export = ["--export", "policy.onnx", "--eval-episodes", "0", *(["--env-id", env_id] if ":" in env_id else [])]
    in_onnx = [
        "import onnxruntime",
        "",
        "session = onnxruntime.InferenceSession('policy.onnx')",
        "print(session.get_modelmeta().custom_metadata_map)  # the inputs, and any resizing or stacking to do first",
        "actions, *_ = session.run(None, inputs)  # a dict of arrays, with a row for each env",
    ]
    return [
        "## Use it",
        _fenced("python", "\n".join(in_python)),
        "Or export it with the `onnx` extra, and run it with onnxruntime alone:",
        _block(["python", script, "--evaluate", repo_id, *export]),
        _fenced("python", "\n".join(in_onnx)),
    ]


def _front_matter(
    hub: Any, env_id: str, env: str, algorithm: str, metrics: dict[str, str], earlier: dict[str, Any]
) -> str:
    """The YAML by which the Hub files the model and shows its score. `env` is the id with any keyword arguments."""
    results = [
        hub.EvalResult(
            task_type="reinforcement-learning",
            task_name="reinforcement-learning",
            dataset_type=_dataset_type(env_id),
            dataset_name=env,
            metric_type=name,
            metric_name=name,
            metric_value=value,
        )
        for name, value in metrics.items()
    ]
    ours = {
        "library_name": "cleanrl-compressed",
        "pipeline_tag": "reinforcement-learning",
        "tags": [env_id, "reinforcement-learning", "deep-reinforcement-learning", "custom-implementation"],
        "model_name": algorithm,
        "eval_results": results,
    }
    kept = {name: value for name, value in earlier.items() if name != "model-index"}  # That is the earlier score.
    return f"---\n{hub.ModelCardData(**(kept | ours)).to_yaml()}\n---"


def _training_arguments(args: Any, flags: dict[str, Any]) -> list[str]:
    """The command-line words that set these flags. Those at their default are left out, where we know it."""
    known_defaults = isinstance(args, RunArgs)
    words = []
    for name, value in flags.items():
        is_default = known_defaults and getattr(args, name) == saved_args.default(args, name)
        if is_default and name not in ("env_id", "seed"):
            continue
        if name == "env_kwargs" and isinstance(value, dict):
            words += [flag_name(name), *format_keywords(value)]
        elif isinstance(value, list | tuple):
            words += [flag_name(name), *map(str, value)]
        elif isinstance(value, bool) and not (known_defaults and saved_args.default(args, name) is None):
            words.append(flag_name(name if value else f"no_{name}"))
        else:
            words += [flag_name(name), str(value)]
    return words


def _ticks(text: str, fewest: int) -> str:
    """A fence of backticks that is longer than any run of them in the text."""
    longest = max(map(len, re.findall("`+", text)), default=0)
    return "`" * max(fewest, longest + 1)


def _code(value: object) -> str:
    # A line break or a bar would end the table's cell.
    text = " ".join(str(value).split()).replace("|", "\\|")
    if text and "`" not in text:
        return f"`{text}`"
    fence = _ticks(text, 1)
    return f"{fence} {text} {fence}"


def _block(*commands: list[str]) -> str:
    return _fenced("bash", "\n".join(map(shlex.join, commands)))


def _fenced(language: str, text: str) -> str:
    fence = _ticks(text, 3)
    return f"{fence}{language}\n{text}\n{fence}"


def _dataset_type(env_id: str) -> str:
    """The Hub takes only a name, or an owner and a name, of ASCII letters, digits and a few signs."""
    owner, slash, name = env_id.rpartition(":")[2].rpartition("/")
    return re.sub(r"[^\w-]", "-", owner, flags=re.ASCII) + slash + re.sub(r"[^\w.-]", "-", name, flags=re.ASCII)
