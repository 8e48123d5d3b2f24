"""What CHANGELOG.md promises to those who hold a copy of an earlier release's script."""

import inspect
import re
import shutil
from pathlib import Path

import pytest
from helpers import DATA, PONG, ROOT, dqn, main, rnnsac, train, weights
from make_format_samples import sweep_folder

from rl_utils.errors import UserError
from rl_utils.sweep.planning import import_script

RELEASED = DATA / "formats" / "dqn_of_release_0.3.py.txt"


@pytest.mark.slow
def test_the_released_dqn_trains_and_resumes_after_the_upgrade_step():
    source = RELEASED.read_text()
    with pytest.raises(UserError, match=r"CHANGELOG\.md says how"):
        import_script(Path(shutil.copy(RELEASED, "old.py")).resolve())

    imports = re.search(r"```python\n(.*?)```", (ROOT / "CHANGELOG.md").read_text(), re.S)[1]
    buffer = source[source.index("class CompressedReplayBuffer") : source.index("class QNetwork")]
    source = source.replace(buffer, inspect.getsource(dqn.CompressedReplayBuffer) + "\n\n")
    source = re.sub(r"from rl_utils.transitions .*\n", imports, re.sub(r"from rl_utils.frames .*\n", "", source))
    Path("mine.py").write_text(source)
    mine = import_script(Path("mine.py").resolve())

    flags = "--env-id", PONG, "--total-timesteps", 30, "--learning-starts", 20, "--batch-size", 4, "--eval-episodes", 0
    main(mine, *flags, "--buffer-size", 50, "--target-network-frequency", 16, "--run-dir", "mine")
    assert weights("mine").equal(weights(train(dqn, *flags)))
    for script, folder in ((mine, "a"), (dqn, "b")):
        main(script, "--resume", shutil.copytree(DATA / "formats/v3/dqn", folder), "--total-timesteps", 70)
    assert weights("a").equal(weights("b"))


def test_a_stored_sweep_goes_on_with_todays_script():
    shutil.copy(RELEASED, shutil.copytree(DATA / "formats/v3/sweep", "sweep") + "/rnnsac_pomdp.py")
    folder = sweep_folder(Path("sweep"))
    assert folder.script.read_text() == Path(rnnsac.__file__).read_text() and folder.ended == [1]
    assert Path("sweep/rnnsac_pomdp.earlier.txt").read_text() == RELEASED.read_text()
