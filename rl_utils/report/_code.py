"""Whether runs used the same code, judged by what each recorded in its folder. None of that code is run."""

import re
from collections import defaultdict
from contextlib import suppress

from rl_utils._files.run_folder import EARLIER_COPY, MODULES
from rl_utils.report._runs import Result


def differ_in_code(runs: list[Result]) -> bool:
    """Whether the script, or a module of the user's, was edited between any two of these runs."""
    return any(len(versions) > 1 for versions in _versions_by_file(runs).values())


def notes_on_code(group_name: str, runs: list[Result]) -> list[str]:
    """What a reader must know about the code of the runs that one group pools."""
    by_file = _versions_by_file(runs)
    # A run from before the digest was recorded is known by its release alone.
    releases = {str(run.flags.get("written_by")) for run in runs}
    digests = {digest for run in runs for digest in run.recorded("rl_utils")}
    counts = {name: len(versions) for name, versions in by_file.items()}
    counts["rl_utils"] = max(len(releases), len(digests))
    notes = [
        f"{group_name} pools runs of {count} different versions of {name}."
        for name, count in counts.items()
        if count > 1 and len(runs) > 1
    ]

    commits = {commit for run in runs for commit in run.recorded("git_commits")}
    if len(commits) > 1 and len(runs) > 1:
        short = sorted(re.sub(r"^(\w{8})\w+", r"\1", commit) for commit in commits)
        notes.append(f"{group_name} pools runs from the git commits {', '.join(short)}.")

    for run in runs:
        pattern = f"*.py{EARLIER_COPY}*"
        earlier_copies = [*run.folder.glob(pattern), *(run.folder / MODULES).rglob(pattern)]
        if changed := sorted({path.name.rpartition(EARLIER_COPY)[0] for path in earlier_copies}):
            notes.append(f"{run.folder} was resumed after {', '.join(changed)} had changed.")
    return notes


def _versions_by_file(runs: list[Result]) -> dict[str, set[bytes | str]]:
    """A module that only some of the runs imported, such as their env's, is compared among those."""
    versions: dict[str, set[bytes | str]] = defaultdict(set)
    for run in runs:
        with suppress(OSError):  # The copy may have been deleted.
            source = (run.folder / run.script_name).read_bytes()
            versions[run.script_name].add(source)
        modules = run.status.get("modules")
        for name, digest in modules.items() if isinstance(modules, dict) else ():
            versions[name].add(str(digest))
    return versions
