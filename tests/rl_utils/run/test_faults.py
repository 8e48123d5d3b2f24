import errno
import json
import os
import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, at_step, ddpg, dqn, interrupted_at, main, python, refusal, train, weights

from rl_utils import checkpoint
from rl_utils._files import archive, atomic
from rl_utils.errors import UserError
from rl_utils.hardware import machine
from rl_utils.models import load_model, save_model

STATE = {"array": np.arange(9), "blobs": [b"", b"clip"], "tensor": torch.ones(2), 3: (1.5, None, "x", 2**100)}


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="uses SIGKILL")
def test_sigkill_in_the_middle_of_a_save():
    with interrupted_at(50):
        train(ddpg)
    code = (
        "import os, numpy\nfrom helpers import *\nwrite, n = numpy.lib.format.write_array, iter(range(99))\n"
        "numpy.lib.format.write_array = lambda *a, **k: os.kill(os.getpid(), 9) if next(n) == 20 else write(*a, **k)\n"
        "main(ddpg, '--resume', 'run')"
    )
    assert python("-c", code, check=False).returncode == -9
    assert Path("run/checkpoint.zip.partial").stat().st_size > 0
    assert checkpoint.load("run/checkpoint.zip")["step"] == 50
    assert weights(train(ddpg)).equal(weights(train(ddpg, run_dir="whole")))
    assert not list(Path("run").glob("*.partial"))


@pytest.mark.slow
def test_a_full_disk_leaves_the_earlier_files_whole(monkeypatch, capsys):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    flags = "--checkpoint-frequency", 40, "--eval-frequency", 40, "--eval-episodes", 1
    with monkeypatch.context() as patch, at_step(50, lambda: patch.setattr(os, "fsync", full)):
        assert "No space left on device" in refusal(capsys, train, ddpg, *flags)
    assert checkpoint.load("run/checkpoint.zip")["step"] == 40
    main(ddpg, "--evaluate", "run")
    assert weights(train(ddpg, *flags)).equal(weights(train(ddpg, run_dir="whole")))


@pytest.mark.slow
def test_no_flipped_bit_or_truncation_goes_unnoticed():
    checkpoint.save("good.zip", STATE)
    data, good = Path("good.zip").read_bytes(), repr(checkpoint.load("good.zip"))
    assert good == repr(STATE)
    refused = 0
    for position in range(len(data)):
        flipped = bytearray(data)
        flipped[position] ^= 1 << position % 8
        Path("bad.zip").write_bytes(flipped)
        try:
            assert repr(checkpoint.load("bad.zip")) == good  # a date, say
        except UserError:
            refused += 1
    assert refused > len(data) / 2
    for length in range(0, len(data), 13):
        Path("bad.zip").write_bytes(data[:length])
        with pytest.raises(UserError, match="damaged"):
            checkpoint.load("bad.zip")


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:9000]), "is damaged"),
        (lambda path: torch.save(Trap(), path), "is not a cleanrl-compressed checkpoint"),
        (lambda path: path.write_bytes(pickle.dumps(Trap())), "is not a checkpoint"),
        (lambda path: archive.write(path, "dataset", 1, {}), "is not a cleanrl-compressed checkpoint"),
        (lambda path: archive.write(path, "checkpoint", 6, {}), "format version 6, and this release reads up to 5"),
    ],
)
def test_a_bad_checkpoint_is_refused_and_the_folder_is_not_touched(spoil, cause, capsys):
    with interrupted_at(10):
        train(ddpg)
    spoil(Path("run/checkpoint.zip"))
    before = {path: path.read_bytes() for path in Path("run").glob("[!.]*")}
    assert cause in refusal(capsys, train, ddpg)
    assert before == {path: path.read_bytes() for path in Path("run").glob("[!.]*")}
    assert not Path("sprung").exists()


def test_bad_model_files_are_refused():
    network, path = torch.nn.Linear(50, 50), Path("model")
    save_model(network, path)
    with pytest.raises(UserError, match=r"weight has shape \(50, 50\), and this env needs \(2, 50\)"):
        load_model(torch.nn.Linear(50, 2), path)
    data = bytearray(path.read_bytes())
    data[5000] ^= 1
    path.write_bytes(data)
    with pytest.raises(UserError, match="wrong checksum"):
        load_model(network, path)
    torch.save({"weight": Trap()}, path)
    with pytest.raises(UserError, match="more than tensors"):
        load_model(network, path)
    assert not Path("sprung").exists()


def test_a_newer_args_file_is_refused(capsys):
    path = train(ddpg) / "args.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 2}))
    assert "upgrade cleanrl-compressed" in refusal(capsys, main, ddpg, "--evaluate", "run")


def test_members_may_pass_the_32_bit_limit(monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 100)
    checkpoint.save("big.zip", {"blobs": [bytes(300)] * 3, "array": np.ones(300)})
    assert checkpoint.load("big.zip")["blobs"] == [bytes(300)] * 3


def test_a_non_finite_loss_stops_the_run_and_keeps_the_checkpoint(monkeypatch, capsys):
    with at_step(90, lambda: monkeypatch.setattr(ddpg.F, "mse_loss", lambda q, _: q.mean() * np.nan)):
        assert "losses/qf1_loss became nan" in refusal(capsys, train, ddpg, "--checkpoint-frequency", 40)
    assert checkpoint.load("run/checkpoint.zip")["step"] == 80
    assert weights("run").isfinite().all()


def test_non_finite_weights_are_never_saved(toy_pixels, monkeypatch, capsys):
    monkeypatch.setattr(dqn.nn.utils, "clip_grad_norm_", lambda weights, _: next(weights).grad.fill_(np.nan))
    assert "weights are not finite" in refusal(capsys, train, dqn, "--total-timesteps", 24)
    assert not list(Path("run").glob("*.cleanrl_model"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("membership", "folder", "files"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current")),
        ("4:memory:/job/step", "memory/job", ("memory.limit_in_bytes", "memory.usage_in_bytes")),
    ],
)
def test_a_buffer_that_will_outgrow_the_container_gets_a_warning(membership, folder, files, monkeypatch, capsys):
    group = Path("cgroup", folder)
    group.mkdir(parents=True)
    for name, content in zip((*files, "memory.stat"), ("5000000", "4000000", "anon 1\n"), strict=True):
        (group / name).write_text(content)
    Path("membership").write_text(membership + "\n")
    monkeypatch.setattr(machine, "_CGROUP_ROOT", Path("cgroup"))
    monkeypatch.setattr(machine, "_OWN_CGROUPS", Path("membership"))
    with interrupted_at(2001):
        train(ddpg, "--total-timesteps", 1e6, "--buffer-size", 1e6, "--learning-starts", 1e4)
    assert (
        "warning: the buffer should reach about 21.1MB with 1,000,000 transitions, but only 1.0"
        in capsys.readouterr().err
    )


@pytest.mark.slow
def test_the_package_works_where_numba_cannot_cache():
    """Permissions do not bind root, so a file stands wherever a cache folder would go."""
    shutil.copytree(ROOT / "rl_utils", "site/rl_utils", ignore=shutil.ignore_patterns("__pycache__"))
    for blocked in ("site/rl_utils/compressed_array/__pycache__", "home"):
        Path(blocked).touch()
    home = str(Path("home").resolve())
    code = (
        "from rl_utils import rows; store = rows.RowStore(2, 'delta'); store.append([[4, 2]] * 9999);"
        "print(store[[0]].astype(int), rows.__file__)"
    )
    done = python("-c", code, env={"PYTHONPATH": "site", "HOME": home, "XDG_CACHE_HOME": home, "NUMBA_CACHE_DIR": ""})
    assert done.stdout.startswith("[[4 2]] ") and "site" in Path(done.stdout.split(maxsplit=2)[2]).parts


@pytest.mark.parametrize("has_locks", [True, False])
def test_two_writers_of_one_file_leave_a_whole_one(has_locks, monkeypatch):
    def no_locks(descriptor, blocking):
        raise OSError(errno.ENOLCK, "No locks available")

    if not has_locks:
        monkeypatch.setattr(atomic, "lock_descriptor", no_locks)
    path = Path("file")
    with atomic.replace_atomically(path) as slow:
        slow.write(b"slow" * 9999)
        atomic.write_bytes(path, b"quick")
        assert path.read_bytes() == b"quick"
    assert path.read_bytes() == b"slow" * 9999

    path.unlink()
    with pytest.raises(FileExistsError), atomic.replace_atomically(path, overwrite=False) as slow:
        slow.write(b"slow")
        atomic.write_bytes(path, b"quick")
    assert path.read_bytes() == b"quick" and os.listdir() == ["file"]
