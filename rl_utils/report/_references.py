"""Which reference scores normalise each env's returns: those in the user's files, or else Atari's."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from rl_utils.errors import UserError
from rl_utils.flags.keywords import env_name, parse_keywords
from rl_utils.report._atari import CREDIT, find_game, plain_id
from rl_utils.report._score_file import read_scores


class Reference(NamedTuple):
    name: str
    """What the notes call the env."""
    suite: str
    """The envs of one suite are aggregated together."""
    low: float
    high: float
    is_built_in: bool

    def normalise(self, score: float) -> float:
        return (score - self.low) / (self.high - self.low)


@dataclass
class References:
    by_env: dict[str, Reference] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def are_all_human(self) -> bool:
        """Of a user's scores we do not know whose they are, nor whether their envs are games."""
        return all(reference.is_built_in for reference in self.by_env.values())

    @property
    def score_name(self) -> str:
        return "human-normalised" if self.are_all_human else "normalised"

    @property
    def env_word(self) -> str:
        return "game" if self.are_all_human else "env"


def find_references(envs: Sequence[str], files: dict[Path, dict[str, tuple[float, float]]]) -> References:
    """`files` is what `read_files` gives. Each file is a suite."""
    references = References()
    stems = [path.stem for path in files]
    for path, rows in files.items():
        suite = path.stem if stems.count(path.stem) == 1 else str(path)
        used = set()
        for env in envs:
            game = find_game(env)
            if env in rows:
                reference = Reference(env, suite, *rows[env], is_built_in=False)
            elif game and game.name in rows:  # A game's name covers ids with and without sticky actions.
                reference = Reference(game.name, f"{suite} ({game.family})", *rows[game.name], is_built_in=False)
            else:
                continue
            if env in references.by_env:
                raise UserError(f"--reference-scores: {env} is in {path} and in another file, but can have one suite")
            references.by_env[env] = reference
            used.add(reference.name)
        if not used:
            raise UserError(
                f"--reference-scores: {path} names none of the runs' envs. It has {some(list(rows))}, "
                f"and the runs have {some(envs)}"
            )
        references.notes.append(f"The reference scores of {suite} are from {path}.")
        if unused := [name for name in rows if name not in used]:
            references.notes.append(f"{suite} is incomplete: the report has no run on {some(unused)}.")

    for env in envs:
        if env not in references.by_env and (game := find_game(env)):
            references.by_env[env] = Reference(game.name, game.family, game.random, game.human, is_built_in=True)
    if any(reference.is_built_in for reference in references.by_env.values()):
        references.notes.append(CREDIT)
    if raw := [env for env in envs if env not in references.by_env]:
        references.notes.append(
            f"There are no reference scores, and so only raw scores, for {', '.join(raw)}; see --reference-scores."
        )
    return references


def read_files(paths: Sequence[Path]) -> dict[Path, dict[str, tuple[float, float]]]:
    """For each file and each env in it, the scores that normalise to 0 and to 1."""
    return {path: {_as_in_tables(env): scores for env, scores in read_scores(path).items()} for path in paths}


def _as_in_tables(env: str) -> str:
    """Keyword arguments may be typed in any order."""
    if "=" not in env:
        return plain_id(env)
    try:
        env_id, *words = shlex.split(env)
        return env_name(plain_id(env_id), parse_keywords(words))
    except (ValueError, UserError) as error:
        raise UserError(f"--reference-scores: {env!r} is not an env's id followed by words such as size=5") from error


def some(names: Sequence[str]) -> str:
    shown = ", ".join(names[:6])
    return shown if len(names) <= 6 else f"{shown} and {len(names) - 6} more"
