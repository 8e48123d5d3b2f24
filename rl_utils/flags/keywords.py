"""Keyword arguments on a command line, as in `--env-kwargs size=5 name=maze 'goal=[3, 4]'`. No value is ever run."""

import ast
import json
import shlex
from collections.abc import Sequence
from typing import Any

from rl_utils._files.atomic import is_plain
from rl_utils.errors import UserError


def parse_keywords(words: Sequence[str]) -> dict[str, Any]:
    """Each word is NAME=VALUE, or a whole dict. A value is read as JSON or as a Python literal, and else is text."""
    keywords: dict[str, Any] = {}
    for word in words:
        name, equals, text = word.partition("=")
        if word.lstrip().startswith("{") and isinstance(whole := _value(word), dict):
            keywords |= whole
        elif equals and name.isidentifier():
            keywords[name] = _value(text)
        else:
            raise UserError(f"--env-kwargs takes words such as size=5 or 'goal=[3, 4]', not {word!r}")
    return keywords


def format_keywords(keywords: dict[str, Any]) -> list[str]:
    """The words from which `parse_keywords` gives these values back."""
    words = []
    for name, value in keywords.items():
        needs_no_quotes = isinstance(value, str) and not _opens_a_literal(value) and _value(value) == value
        words.append(f"{name}={value if needs_no_quotes else json.dumps(value)}")
    return words


def as_saved(keywords: dict[str, Any]) -> dict[str, Any]:
    """A copy as `args.json` gives it back, so that an env gets the same values before and after a resume."""
    return json.loads(json.dumps(keywords))


def _opens_a_literal(text: str) -> bool:
    return text.lstrip().startswith(("[", "{", "(", "'", '"'))


def _value(text: str) -> Any:
    for read in (json.loads, ast.literal_eval):
        try:
            value = read(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if is_plain(value):
            return json.loads(json.dumps(value))
    if text in ("inf", "-inf"):
        return float(text)
    if _opens_a_literal(text):
        raise UserError(
            f"--env-kwargs cannot read {text!r}: a value is a number, text, True, False, None, or a list or a dict "
            "of those. Put a word that has spaces in quotes, as in 'goal=[3, 4]'"
        )
    return text


def env_name(env_id: str, env_kwargs: dict[str, Any]) -> str:
    """An env's id, followed by its keyword arguments in a fixed order. Scores compare only under the same name."""
    in_order = json.loads(json.dumps(env_kwargs, sort_keys=True))
    return f"{env_id} {shlex.join(format_keywords(in_order))}" if env_kwargs else env_id
