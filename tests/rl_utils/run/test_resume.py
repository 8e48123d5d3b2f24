import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import (
    PONG,
    ROOT,
    SCRIPTS,
    at_step,
    ddpg,
    dqn,
    il,
    interrupted_at,
    main,
    ppo,
    python,
    refusal,
    rnnsac,
    scalars,
    small,
    train,
    weights,
)

from rl_utils import checkpoint
from rl_utils.envs import Envs
from rl_utils.run import Run
from rl_utils.run._metrics import Metrics

CASES = {  # flags, and the step to stop at: after some updates, in mid-episode and for PPO in mid-rollout
    "dqn": ("--env-id ALE/Breakout-v5 --num-envs 2 --n-step 3 --exploration-fraction 0.9", 38),
    "rainbow": ("--env-id ALE/Breakout-v5 --num-envs 2 --encoder data-efficient", 38),
    "ppo": (f"--env-id {PONG}", 22),
    "anyppo": ("--env-id helpers:Arm-v0 --frame-stack 2", 22),
    "ddpg": ("--env-id Hopper-v5 --policy-noise 0.2 --num-envs 2", 84),
    "il": ("", 3),
    "cql": ("", 4),
    "drqv2": ("--env-id Pendulum-v1 --num-envs 2", 38),
    "rlpd": ("--env-id helpers:Arm-v0 --num-envs 2 --cloning-steps 3 --frame-stack 2", 38),
    "rnnsac": ("", 172),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_lone_copy_of_the_script_resumes_in_a_new_process_bit_for_bit(name, capsys):
    script, (flags, stop) = SCRIPTS[name], CASES[name]
    whole = train(script, *flags.split(), run_dir="whole")
    with interrupted_at(stop):
        train(script, *flags.split(), run_dir="stopped")
    message = capsys.readouterr().err
    assert f"python -m {script.__name__} --resume stopped" in message and "--evaluate stopped" in message
    assert not weights("stopped").equal(weights(whole))

    Path("empty").mkdir()
    copy = Path(shutil.copy(script.__file__, "empty"))
    moved = Path("stopped").rename("moved run")
    assert f"resuming at step {stop}" in python(copy.name, "--resume", "../moved run/", cwd="empty").stderr
    assert weights(moved).equal(weights(whole))
    assert scalars(moved, "charts/episodic_return") == scalars(whole, "charts/episodic_return")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dqn", "ppo"])
def test_tiles_give_the_weights_of_no_compression_across_a_resume(name):
    script, (_, stop) = SCRIPTS[name], CASES[name]
    flags = "--env-id", "BreakoutNoFrameskip-v4", "--compression"
    with interrupted_at(stop):
        train(script, *flags, "tiles")
    assert weights(train(script, *flags, "tiles")).equal(weights(train(script, *flags, "none", run_dir="none")))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_env", "env_id", "asynchronous"),
    [
        (dqn.make_env, "ALE/Breakout-v5", False),
        (ddpg.make_env, "Hopper-v5", True),
        (rnnsac.make_env, "CartPole-v1", False),
    ],
)
def test_envs_are_restored_in_later_episodes_and_lives(make_env, env_id, asynchronous, capsys):
    def play(envs, steps):
        return [envs.step(envs.action_space.sample())[0].tobytes() for _ in range(steps)]

    with closing(Envs(make_env, env_id, 2, 0, asynchronous)) as envs:
        play(envs, 330)
        assert len(envs.pop_finished_games()) >= 2
        checkpoint.save("envs.zip", envs.state_dict())
        expected = play(envs, 250)
    with closing(Envs(make_env, env_id, 2, 99, asynchronous)) as envs:
        envs.load_state_dict(checkpoint.load("envs.zip"))
        assert play(envs, 250) == expected
    assert "could not be restored" not in capsys.readouterr().err


@pytest.mark.slow
def test_an_env_that_cannot_be_restored_starts_a_new_episode(monkeypatch, capsys):
    def unrepeatable(env_id):
        return gym.wrappers.TransformObservation(gym.make(env_id), lambda o: o * np.random.default_rng().random(), None)

    monkeypatch.setattr(ddpg, "make_env", unrepeatable)
    with interrupted_at(50):
        train(ddpg)
    train(ddpg, "--total-timesteps", 260)
    assert "continues with a new episode" in capsys.readouterr().err
    assert [step for step, _ in scalars("run", "charts/episodic_return")] == [250]


def crash():
    raise OSError("the machine died")


@pytest.mark.slow
def test_after_a_crash_the_curve_has_no_doubled_steps():
    flags = "--checkpoint-frequency", 100, "--eval-frequency", 60, "--eval-episodes", 1
    whole = train(rnnsac, *flags, run_dir="whole")
    with at_step(190, crash), pytest.raises(OSError, match="died"):
        train(rnnsac, *flags)
    assert scalars("run", "eval/mean_return")[-1][0] == 180
    train(rnnsac, *flags)
    for tag in ("charts/episodic_return", "eval/mean_return", "losses/qf_loss"):
        assert scalars("run", tag) == scalars(whole, tag) != []
    assert Path("run/best.cleanrl_model").read_bytes() == (whole / "best.cleanrl_model").read_bytes()


@pytest.mark.slow
def test_a_signal_abandons_an_evaluation_and_the_resumed_run_repeats_it(monkeypatch):
    flags = "--eval-frequency", 60, "--eval-episodes", 1
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=r"^130$"):
        patch.setattr(ddpg.Games, "play", lambda *_: signal.raise_signal(signal.SIGINT) or pytest.fail("went on"))
        train(ddpg, *flags)
    assert [step for step, _ in scalars(train(ddpg, *flags), "eval/mean_return")] == [60, 120]


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="uses process groups")
def test_spawned_workers_outlive_a_signal_to_the_whole_group():
    flags = [*small(rnnsac), "--num-envs", "2", "--async-envs", "--run-dir", "run", "--checkpoint-frequency", "20"]
    Path("spawned.py").write_text(
        "import multiprocessing\nfrom cleanrl_compressed.rnnsac_pomdp import *\nif __name__ == '__main__':\n"
        "    multiprocessing.set_start_method('spawn')\n    cli.launch(Args, train, evaluate)\n"
    )
    command = [sys.executable, "spawned.py", *flags, "--total-timesteps", "600"]
    with subprocess.Popen(command, start_new_session=True, env={**os.environ, "PYTHONPATH": str(ROOT)}) as process:
        while not Path("run/checkpoint.zip").exists() and process.poll() is None:
            time.sleep(0.01)
        os.killpg(process.pid, signal.SIGTERM)
    assert process.returncode == 143
    main(rnnsac, "--resume", "run", "--no-async-envs")
    assert weights("run").equal(weights(train(rnnsac, "--num-envs", 2, "--total-timesteps", 600, run_dir="whole")))


@pytest.mark.slow
def test_a_finished_run_dir_is_left_alone(capsys):
    before = (train(ddpg) / "checkpoint.zip").stat().st_mtime_ns
    assert (train(ddpg) / "checkpoint.zip").stat().st_mtime_ns == before
    assert "is finished" in capsys.readouterr().err


@pytest.mark.slow
def test_two_processes_cannot_share_a_folder():
    second = []
    with at_step(10, lambda: second.append(python(ddpg.__file__, "--resume", "run", check=False))):
        train(ddpg)
    assert (second[0].returncode, second[0].stderr) == (1, "error: another process is using run\n")


def test_runs_started_in_one_second_get_two_folders(monkeypatch, toy_pixels):
    monkeypatch.setattr(time, "time", lambda: 1e9)
    for _ in range(2):
        main(ppo, *small(ppo), "--env-id", "ALE/Pong-v5")
    assert sorted(os.listdir("runs")) == [
        f"ALE-Pong-v5__ppo_atari_compressed__1__{second}" for second in (10**9, 10**9 + 1)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("script", "tag"), [(dqn, "charts/epsilon"), (ppo, "charts/learning_rate")])
@pytest.mark.parametrize("finish_first", [False, True])
def test_extending_a_run_never_raises_its_schedule(script, tag, finish_first, toy_pixels):
    flags = "--checkpoint-frequency", 16, *(["--exploration-fraction", 0.9] if script is dqn else [])
    if finish_first:
        train(script, *flags)
    else:
        with interrupted_at(32):
            train(script, *flags)
    main(script, "--resume", "run", "--total-timesteps", 160)
    steps, values = zip(*scalars("run", tag), strict=True)
    assert steps[-1] == 160 and list(values) == sorted(values, reverse=True) and 0 < values[-1] < 0.1 * values[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--gamma", 0.99], "--gamma cannot change on resume: the run has 0.5, and you gave 0.99"),
        (["--env-id", "Hopper-v5"], "--env-id cannot change"),
        (["--total-timesteps", 100], "--total-timesteps"),
    ],
)
def test_fixed_flags_are_refused_by_name_even_at_their_default(flags, cause, capsys):
    saved = (train(ddpg, "--gamma", 0.5) / "args.json").read_text()
    assert cause in refusal(capsys, main, ddpg, "--resume", "run", *flags)
    assert Path("run/args.json").read_text() == saved


@pytest.mark.slow
def test_what_cannot_be_resumed_says_why(capsys):
    assert "there is no run in nowhere" in refusal(capsys, main, ddpg, "--resume", "nowhere")
    run = train(ddpg)
    assert "holds a DDPG run, and this script is DQN: use ddpg_continuous.py" in refusal(
        capsys, main, dqn, "--resume", run
    )
    (run / "checkpoint.zip").unlink()
    assert "is missing" in refusal(capsys, main, ddpg, "--resume", run, "--total-timesteps", 500)
    (run / "args.json").unlink()
    assert "another run's files" in refusal(capsys, train, ddpg)


@pytest.mark.slow
def test_a_new_flag_takes_its_default_and_a_changed_script_gets_a_warning(capsys):
    with interrupted_at(50):
        train(ddpg)
    saved = json.loads(Path("run/args.json").read_text())
    del saved["tau"]
    Path("run/args.json").write_text(json.dumps(saved))
    Path("run/ddpg_continuous.py").write_text("# as it was")
    assert ddpg.train(ddpg.Args(resume=Path("run"))) == Path("run")
    assert "ddpg_continuous.py has changed" in capsys.readouterr().err
    assert json.loads(Path("run/args.json").read_text())["tau"] == 0.005
    assert [path.read_text() for path in Path("run").glob("*.py.before-*")] == ["# as it was"]


@pytest.mark.slow
def test_imitation_refuses_other_data_on_resume(capsys):
    with interrupted_at(2):
        train(il)
    other = ROOT / "tests/data/datasets/sb3/partial/replay_buffer.pkl.gz"
    assert "not the data that this run began with" in refusal(capsys, main, il, "--resume", "run", "--dataset", other)


def test_a_fork_resumes_its_own_state_by_adding_entries():
    def fork():
        args = ddpg.Args(env_id="Pendulum-v1", total_timesteps=10, eval_episodes=0, run_dir="run")
        state = {"tree": np.zeros(3), "seen": [], "count": 0}
        with Run(args) as run:
            run.resume(state, model=torch.nn.Linear(1, 1))
            while True:
                if run.checkpoint_due:
                    run.save()
                if run.done:
                    break
                state["tree"] += run.step + 1
                state["seen"].append(np.random.random())
                state["count"] += 1
                run.advance()
        return state

    with interrupted_at(4):
        fork()
    state = fork()
    assert (state["tree"].tolist(), state["count"]) == ([55] * 3, 10)
    assert state["seen"] == np.random.RandomState(1).random(10).tolist()


@pytest.mark.slow
def test_wandb_continues_under_the_same_id():
    import wandb

    try:
        with interrupted_at(60):
            train(ddpg, "--track")
        main(ddpg, "--resume", "run")
    finally:
        wandb.teardown()
    logs = list(Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert {log.name for log in logs} == {f"run-{json.loads(Path('run/status.json').read_text())['id']}.wandb"}
    assert all(b"losses/qf1_loss" in log.read_bytes() for log in logs)
    assert weights("run").equal(weights(train(ddpg, run_dir="untracked")))


@pytest.mark.slow
def test_a_copy_gets_a_wandb_run_of_its_own_and_a_renamed_run_does_not(monkeypatch):
    ids = []
    monkeypatch.setattr(Metrics, "_start_wandb", lambda metrics, args, run_id: ids.append(run_id))
    with interrupted_at(40):
        train(ddpg, "--track")
    shutil.copytree("run", "copy")
    Path("run").rename("moved")
    with interrupted_at(60):
        main(ddpg, "--resume", "copy")
    for folder in ("copy", "moved"):
        main(ddpg, "--resume", folder)
    assert ids[0] == ids[3] != ids[1] == ids[2]


@pytest.mark.slow
def test_resuming_a_backup_of_hard_links_leaves_the_originals_curve():
    def back_up():
        shutil.copytree("run", "backup", copy_function=os.link)

    with at_step(50, back_up):
        train(ddpg, "--checkpoint-frequency", 40)
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    main(ddpg, "--resume", "backup")
    assert {path: path.read_bytes() for path in Path("run").iterdir()} == before


@pytest.mark.slow
@pytest.mark.parametrize("spoil", [lambda state: state[:40], lambda state: b"\x7f" * len(state)])
def test_an_emulator_state_that_no_longer_loads_gives_a_new_episode(spoil, capsys):
    with interrupted_at(30):
        train(dqn)
    saved = checkpoint.load("run/checkpoint.zip")
    with dqn.make_env("MsPacmanNoFrameskip-v4") as env:
        saved["state"]["envs"]["histories"][0]["emulator"] = spoil(env.unwrapped.ale.cloneState().serialize())
    checkpoint.save("run/checkpoint.zip", saved)
    main(dqn, "--resume", "run")
    assert "continues with a new episode" in capsys.readouterr().err
    assert checkpoint.load("run/checkpoint.zip")["step"] == 60
