"""The command line of a script: `tyro.cli(Args)`, then training or `--evaluate`, with errors as one line."""

import sys
from collections.abc import Callable, Sequence
from decimal import Decimal, InvalidOperation
from functools import partial
from typing import TypeVar

import tyro

from rl_utils._display.terminal import script_of, short_errors
from rl_utils.errors import UserError
from rl_utils.flags import RunArgs, presets
from rl_utils.flags.hints import Switch, flag_hints, flag_name, hint_parts
from rl_utils.run import evaluating

__all__ = ["launch", "parse"]

_Args = TypeVar("_Args")
_RunArgs = TypeVar("_RunArgs", bound=RunArgs)


def launch(
    args_class: type[_RunArgs],
    train: Callable[[_RunArgs], object],
    play: Callable[..., list[float]],
    argv: Sequence[str] | None = None,
) -> None:
    """Parse the command line, and call `train(args)`, or with --evaluate `play(args, model_path, **output)`.

    In place of `play`, give an `evaluate` with CleanRL's arguments, `args` and the options of `Games`, as our scripts
    do. It gets its `make_env` from the same script's `env_maker(args)`.
    """
    with short_errors():
        args = parse(args_class, argv)
        if args.evaluate is None:
            train(args)
        else:
            bound = evaluating.with_flags(play, args) if evaluating.is_evaluate(play) else partial(play, args)
            evaluating.evaluate_from_flags(
                args, args.evaluate, bound, script_of(play), getattr(play, "__globals__", {})
            )


def parse(args_class: type[_Args], argv: Sequence[str] | None = None) -> _Args:
    """`tyro.cli(args_class)`, but whole numbers may be written as `1e6`, and the typed flags are remembered."""
    hints = flag_hints(args_class)
    words = [
        part
        for word in (sys.argv[1:] if argv is None else argv)
        for part in (word.split("=", 1) if word.startswith("--") else [word])
    ]
    cleaned, typed, name = [], set(), None
    for index, word in enumerate(words):
        if not word.startswith("--"):
            cleaned.append(_whole_number(name, word) if name and int in hint_parts(hints[name]) else word)
            continue
        spelled = word[2:].replace("-", "_")
        name = next((option for option in (spelled, spelled.removeprefix("no_")) if option in hints), None)
        if name is None:
            cleaned.append(word)
            continue
        typed.add(name)
        switch = next((part for part in hint_parts(hints[name]) if isinstance(part, Switch)), None)
        if switch and (index + 1 == len(words) or words[index + 1].startswith("--")):
            cleaned += [flag_name(name), switch.on if name == spelled else switch.off]
        else:
            cleaned.append(flag_name(spelled))
    defaults, rest = presets.take_from(cleaned, args_class)
    args = tyro.cli(args_class, args=rest, default=defaults, description=presets.description(args_class))
    vars(args)["_typed"] = typed  # on resume, a typed flag wins or is refused even if it has its default value
    return args


def _whole_number(name: str, word: str) -> str:
    try:
        number = Decimal(word)
    except InvalidOperation:
        return word  # "None", or something for tyro to refuse
    if not number.is_finite() or number.adjusted() > 18 or number != int(number):
        raise UserError(f"{flag_name(name)} must be a whole number below 1e19, not {word}")
    return str(int(number))
