"""Reference scores, as people and spreadsheets save them."""

from pathlib import Path

import pytest

from rl_utils.errors import UserError
from rl_utils.report._score_file import read_scores


def read(content):
    Path("scores.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_scores(Path("scores.csv"))


@pytest.mark.parametrize(
    "content",
    [
        "env_id,random,expert\nA-v0,-20.5,3234\nB-v0,0,1.125",
        "\ufeffEnv ID,Random score,Expert score\r\nA-v0,-20.5,3234\r\nB-v0,0,1.125\r\n,,\r\n",
        "sep=;\nTask;Min;Max\nA-v0;-20,5;3.234\nB-v0;0;1,125\n",
        "env\trandom\thuman\rA-v0\t\u221220,5\t3\u202f234\rB-v0\t0\t1,125\r",
        'Scores, 2024\n\n,note,expert,env,random\n,"a, b","3,234", A-v0 ,-20.5\n,,1.125,B-v0,0\n,,,C-v0,\nSource: us\n',
        "env;random;expert;note\nA-v0;-2,05E+01;3234;gemäß\nB-v0;0;1,125\n".encode("cp1252"),
        "env;random;expert\nA-v0;-20.5;3'234\nenv;random;expert\nB-v0;0;1.125\nB-v0;0;1.125\n",
    ],
)
def test_every_form_gives_the_same_scores(content):
    assert read(content) == {"A-v0": (-20.5, 3234), "B-v0": (0, 1.125)}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("A-v0,0,1\n", "needs a header"),
        ("env,random,expert\nA-v0,0,1\n".encode("utf-16"), "CSV UTF-8"),
        ("env,random,expert\n", "no scores below"),
        ("env,random,human,expert\nA-v0,0,1,2\n", "human and expert have one role"),
        ("env;random;expert\nA-v0;0;3.234\n", "line 2: 3.234 could mean 3.234 or 3234"),
        ('env,random,expert\nA-v0,0,"3,234"\n', "line 2: 3,234 could mean 3.234 or 3234"),
        ("env;random;expert\nA-v0;0,5;1.5\n", "line 2: 1.5 has another decimal mark"),
        ("env,random,expert\nA-v0,0,3,234\n", "line 2 has more cells"),
        ("env,random,expert\nA-v0,0\n", "line 2: '' is no number"),
        ("env,random,expert\nA-v0,nan,1\n", "'nan' is no number"),
        ("env,random,expert\nA-v0,0,1e999\n", "'1e999' is no number"),
        ("env,random,expert\n,0,1\n", "no env"),
        ("env,random,expert\nA-v0,1,1\n", "must exceed"),
        ("env,random,expert\nA-v0,0,1\nA-v0,0,2\n", "line 3: A-v0 has other scores"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_refused(content, cause):
    with pytest.raises(UserError, match=cause):
        read(content)
