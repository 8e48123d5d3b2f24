import io
import json
import os
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub.constants
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import PONG, SCRIPTS, ddpg, dqn, main, python, refusal, rnnsac, spaces, train, weights

from rl_utils import huggingface
from rl_utils.envs import rendering
from rl_utils.evaluation import Games
from rl_utils.models import find_model, load_model

pytestmark = pytest.mark.slow
REPO = "user/StatelessCartPole-v1-rnnsac_pomdp-seed1"
UPLOAD = "--upload-model", "--eval-episodes", 2


def result_line(capsys):
    return re.findall(r"mean return (\S+ \+/- \S+)", capsys.readouterr().out)[-1]


def test_train_push_pull_and_follow_the_card(hub, capsys):
    run = train(rnnsac, *UPLOAD, "--gamma", 0.9, "--zero-init-states")
    files = hub.repos[REPO]
    (events,) = (path.name for path in run.glob("events.*"))
    assert set(files) == {
        "README.md",
        "args.json",
        "replay.mp4",
        "rnnsac_pomdp.cleanrl_model",
        "rnnsac_pomdp.py",
        events,
    }
    assert hub.commits == 1 and not hub.private and files["replay.mp4"][4:8] == b"ftyp"

    env = rnnsac.make_env("StatelessCartPole-v1")
    shapes, obs = spaces(env.observation_space, env.action_space), torch.randn(8, 5, 5)
    local, pulled = (load_model(rnnsac.Actor(shapes), find_model(source).path) for source in (run, REPO))
    assert local(obs, torch.zeros(8, 128))[0].equal(pulled(obs, torch.zeros(8, 128))[0])
    assert set(hub.downloads) == {"args.json", "rnnsac_pomdp.cleanrl_model"}  # and no code

    card = huggingface_hub.ModelCard(files["README.md"].decode())
    assert {"reinforcement-learning", "StatelessCartPole-v1"} <= set(card.data.tags)
    play, export, reproduce = (shlex.split(line) for line in card.text.splitlines() if line.startswith("python "))
    Path("empty").mkdir()
    Path("empty", play[1]).write_bytes(files[play[1]])
    played = python(*play[1:], cwd="empty", env={"HF_HOME": str(Path("home").resolve())}).stdout
    assert card.data.eval_results[0].metric_value in played
    main(rnnsac, *export[2:])
    assert Path("policy.onnx").exists()
    main(rnnsac, *reproduce[2:], "--run-dir", "again")
    assert weights("again").equal(weights(run))


@pytest.mark.parametrize("name", SCRIPTS)
def test_every_script_evaluates_what_it_pushed(name, hub, toy_pixels, capsys):
    env_id = {"ddpg": "Pendulum-v1", "drqv2": "Dot-v0", "rlpd": "Arm-v0", "rnnsac": "CartPole-v1"}.get(
        name, "ALE/Pong-v5"
    )
    script, run = SCRIPTS[name], train(SCRIPTS[name], "--env-id", env_id)
    main(script, "--evaluate", run, "--upload-model", "--eval-episodes", 1, "--hf-entity", "lab", "--hf-private")
    pushed, (repo,) = result_line(capsys), hub.private
    assert repo == f"lab/{env_id.replace('/', '-')}-{Path(script.__file__).stem}-seed1"
    main(script, "--evaluate", repo)
    assert result_line(capsys) == pushed and hub.commits == 1


def test_access_is_checked_before_training(hub, monkeypatch, capsys):
    for owner in ("stranger", "library"):
        assert "can write only to user, lab" in refusal(capsys, train, rnnsac, *UPLOAD, "--hf-entity", owner)
    hub.role = "read"
    assert "only reads" in refusal(capsys, train, rnnsac, *UPLOAD)
    monkeypatch.delenv("HF_TOKEN")
    assert "hf auth login" in refusal(capsys, train, rnnsac, *UPLOAD)
    assert not Path("run").exists()


def test_passing_errors_are_retried(hub):
    hub.commit_errors = [503, 500]
    train(rnnsac, *UPLOAD)
    assert hub.commits == 1


def test_a_failed_push_gives_a_command_that_works(hub, capsys):
    hub.commit_errors = [403]
    command = refusal(capsys, train, rnnsac, *UPLOAD, run_dir="my run").split("try again with: ")[1]
    assert hub.commits == 0
    main(rnnsac, *shlex.split(command)[3:])
    assert hub.repos[REPO]["rnnsac_pomdp.cleanrl_model"] == Path("my run/best.cleanrl_model").read_bytes()


def test_a_second_push_replaces_stale_files_even_without_a_video(hub, monkeypatch):
    train(rnnsac, *UPLOAD, run_dir="first")
    hub.repos[REPO]["LICENSE"] = b"added by hand"
    monkeypatch.setattr(rendering, "render", lambda env: 1 / 0)
    second = train(rnnsac, *UPLOAD, "--gamma", 0.5, run_dir="second")
    files = hub.repos[REPO]
    assert [name for name in files if name.startswith("events")] == [path.name for path in second.glob("events.*")]
    assert "replay.mp4" not in files and "LICENSE" in files and json.loads(files["args.json"])["gamma"] == 0.5


def test_a_card_cannot_claim_other_flags_than_the_runs(hub, capsys):
    assert "--seed cannot change" in refusal(capsys, main, rnnsac, "--evaluate", train(rnnsac), *UPLOAD, "--seed", 2)


def test_a_private_push_never_goes_to_a_public_repo(hub, capsys):
    hub.repos[REPO] = {}
    assert "is public" in refusal(capsys, train, rnnsac, *UPLOAD, "--hf-private")
    assert hub.commits == 0


def test_push_from_a_users_own_script_keeps_their_text_as_text(hub):
    Path("mine").mkdir()
    torch.save({}, "mine/mine.cleanrl_model")
    args = SimpleNamespace(env_id="a: b\n---\n<i>", exp_name="mine", note="x | ``` <b>\n# y", rate=np.float32(0.5))
    url = huggingface.push_to_hub(args, np.float32([1, 3]), "user/mine", "Mine", "mine", "no-videos")
    card = huggingface_hub.ModelCard(hub.repos["user/mine"]["README.md"].decode())
    assert url == f"{hub.url}/user/mine"
    assert (card.data.eval_results[0].metric_value, card.data.tags[0]) == ("2.00 +/- 1.00", args.env_id)
    assert "| `note` | ```` x \\| ``` <b> # y ```` |" in card.text


def test_a_downloaded_env_id_cannot_import_a_module(hub, capsys):
    train(rnnsac, *UPLOAD)
    flags = json.loads(hub.repos[REPO]["args.json"]) | {"env_id": "this:Env-v0"}
    hub.repos[REPO]["args.json"] = json.dumps(flags).encode()
    assert "imports a module" in refusal(capsys, main, rnnsac, "--evaluate", REPO)
    assert "cannot download user/typo" in refusal(capsys, main, rnnsac, "--evaluate", "user/typo")


def layers(**shapes):
    """Random weights under CleanRL's names, scaled so that the outputs depend on the input."""
    generator = torch.Generator().manual_seed(0)
    state = {}
    for name, shape in shapes.items():
        name = name.replace("network_", "network.")
        state[f"{name}.weight"] = torch.randn(shape, generator=generator) / np.prod(shape[1:]) ** 0.5
        state[f"{name}.bias"] = torch.randn(shape[0], generator=generator) / 100
    return state


def test_cleanrls_dqn_file_takes_the_actions_that_its_weights_choose(hub, capsys, monkeypatch):
    state = layers(
        network_0=(32, 4, 8, 8),
        network_2=(64, 32, 4, 4),
        network_4=(64, 64, 3, 3),
        network_7=(512, 3136),
        network_9=(6, 512),
    )

    def q_values(frames):
        x = torch.as_tensor(frames) / 255
        for layer, stride in ((0, 4), (2, 2), (4, 1)):
            x = F.conv2d(x, state[f"network.{layer}.weight"], state[f"network.{layer}.bias"], stride).relu()
        x = F.linear(x.flatten(1), state["network.7.weight"], state["network.7.bias"]).relu()
        return F.linear(x, state["network.9.weight"], state["network.9.bias"])

    # Pong's frames are much alike. Level the Q-values at one of them, so that what moves decides the action.
    frames, _ = dqn.make_env(PONG).reset(seed=0)
    state["network.9.bias"] -= q_values(np.array(frames)[None])[0]
    content = io.BytesIO()
    torch.save(state, content)
    hub.repos["cleanrl/pong"] = {"dqn_atari.cleanrl_model": content.getvalue(), "dqn_atari.py": b"raise SystemExit"}
    assert "give --env-id" in refusal(capsys, main, dqn, "--evaluate", "cleanrl/pong")

    chosen, expected, play = [], [], Games.play

    def watched(self, policy, *rest, **options):
        def spy(obs, *more):
            actions = policy(obs, *more)
            chosen.append(int(actions[0]))
            expected.append(int(q_values(obs)[0].argmax()))
            return actions

        return play(self, spy, *rest, **options)

    monkeypatch.setattr(Games, "play", watched)
    monkeypatch.setitem(Games.__init__.__kwdefaults__, "max_steps", 100)
    flags = "--env-id", PONG, "--cleanrl-frames", "--eval-episodes", 1, "--eval-epsilon", 0
    main(dqn, "--evaluate", "cleanrl/pong", *flags)
    assert chosen == expected and len(set(chosen)) > 1


def test_cleanrls_ddpg_file_is_evaluated(capsys):
    bounds = {"action_scale": torch.full((1, 1), 2.0), "action_bias": torch.zeros(1, 1)}
    actor = bounds | layers(fc1=(256, 3), fc2=(256, 256), fc_mu=(1, 256))
    torch.save((actor, layers(fc1=(256, 4), fc2=(256, 256), fc3=(1, 256))), "ddpg_continuous_action.cleanrl_model")
    main(ddpg, "--evaluate", os.listdir()[0], "--env-id", "Pendulum-v1", "--eval-episodes", 2)

    def policy(obs):
        x = torch.as_tensor(obs)
        for layer, activation in (("fc1", torch.relu), ("fc2", torch.relu), ("fc_mu", torch.tanh)):
            x = activation(F.linear(x, actor[f"{layer}.weight"], actor[f"{layer}.bias"]))
        return 2 * x.numpy()

    expected = Games(ddpg.make_env, "Pendulum-v1", 2, seed=1).play(policy)
    assert float(result_line(capsys).split()[0]) == pytest.approx(np.mean(expected), abs=0.05)
