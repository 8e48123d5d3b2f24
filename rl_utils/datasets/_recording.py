"""Recording a policy, as a .clips file on Atari and as a .demos file in any other env."""

import dataclasses
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from os import PathLike
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from tqdm import tqdm

from rl_utils._upgrade.datasets import is_same_recording
from rl_utils.datasets._clips.blocks import BlockMaker, rows_of
from rl_utils.datasets._clips.writing import FILE_COMPRESSION, new_clips_file, new_coding
from rl_utils.datasets._dataset import Chunk
from rl_utils.datasets._demos.file import save_demos
from rl_utils.datasets._detect import open_dataset
from rl_utils.datasets._episodes import Step, as_actions
from rl_utils.datasets._errors import reading
from rl_utils.datasets._io import NameTaken, check_writable
from rl_utils.datasets._origin import Origin, atari_origin, registered_options, robot_origin
from rl_utils.envs import Envs
from rl_utils.envs.guard import build_env
from rl_utils.errors import UserError, notice
from rl_utils.observations import flatten

_Policy = Callable[[Any], np.ndarray]
_MOST_CHANNELS = 4  # A last axis that is so short holds channels, not a frame's columns.


def record_policy(
    make_env: Callable[..., gym.Env],
    env_id: str,
    policy: _Policy,
    steps: int,
    path: str | PathLike[str],
    *,
    compression: str = FILE_COMPRESSION,
    seed: int = 0,
    num_envs: int = 1,
    asynchronous: bool | int | None = None,
    recipe: str | None = None,
    episodes: int | None = None,
) -> None:
    """Save `steps` transitions of a policy as a dataset, with the settings of its env, which are read from the env.

    A script passes the `make_env` that it evaluates with, its flags already bound, and the same policy:

        datasets.record_policy(
            partial(make_env, frame_stack=args.frame_stack),
            args.env_id,
            lambda obs: epsilon_greedy(q_network, obs, n_actions, epsilon, rng, device),  # (num_envs, ...) -> actions
            steps,
            args.save_dataset,
            seed=args.seed,
            recipe=f"{steps} steps of model {model.digest} at epsilon {epsilon}, seed {args.seed}",
        )

    Stacks of gray frames with discrete actions are saved as Atari data, and any other env's steps as a robot's. For
    those, `episodes` ends the recording early, once so many whole episodes are saved.

    An existing file is never overwritten. It is reused if it has the same `recipe` and env, and refused otherwise.
    """
    if steps < 1:
        raise UserError(f"cannot record {steps} steps")
    if episodes is not None and episodes < 1:
        raise UserError(f"cannot record {episodes} episodes")
    path = Path(path).expanduser()
    with closing(build_env(make_env, env_id)) as env:
        is_atari = _is_like_atari(env)
        origin = _origin_of_frames(env) if is_atari else dataclasses.replace(robot_origin(_spec_of(env)), env_id=env_id)
    origin = dataclasses.replace(origin, recipe=recipe)
    if is_atari and episodes is not None:
        raise UserError("Atari data is recorded by its number of steps, not of episodes")
    if recipe and _was_recorded_as(path, origin):
        notice(f"{path} was recorded with these settings already, and is reused")
        return
    check_writable(path)

    with closing(Envs(make_env, env_id, num_envs, seed, asynchronous)) as envs:
        if is_atari:
            path = _record_clips(path, envs, policy, steps, origin, compression)
        else:
            recorded = _robot_steps(envs, policy, steps, episodes)
            save_demos(
                path, tqdm(recorded, "recording", None if episodes else steps, unit=" steps", disable=None), origin
            )
        returns = [episode_return for episode_return, _ in envs.pop_finished_games()]
    outcome = f"; its {len(returns)} whole episodes scored {np.mean(returns):.2f} on average" if returns else ""
    notice(f"recorded {len(open_dataset(path)):,} transitions in {path}{outcome}")


def origin_of_env(make_env: Callable[..., gym.Env], env_id: str) -> Origin:
    """The settings of an env with stacks of frames and discrete actions, read from its wrappers and its spaces."""
    with closing(build_env(make_env, env_id)) as env:
        return _origin_of_frames(env)


def _is_like_atari(env: gym.Env) -> bool:
    shape = env.observation_space.shape or ()
    is_stack = env.observation_space.dtype == np.uint8 and len(shape) == 3 and shape[2] > _MOST_CHANNELS
    return is_stack and isinstance(env.action_space, gym.spaces.Discrete)


def _origin_of_frames(env: gym.Env) -> Origin:
    frames: Any = env.observation_space
    actions = env.action_space
    if len(frames.shape or ()) != 3 or frames.dtype != np.uint8 or not isinstance(actions, gym.spaces.Discrete):
        raise UserError(f"a dataset holds uint8 stacks of frames and discrete actions, not {frames} and {actions}")
    origin = atari_origin(_spec_of(env))
    clipped = origin.clipped_rewards
    while isinstance(env, gym.Wrapper) and clipped is None:  # A spec does not tell what a TransformReward does.
        if isinstance(env, gym.wrappers.TransformReward):
            clipped = [env.reward(reward) for reward in (-5.0, 0.0, 5.0)] == [-1, 0, 1] or None
        env = env.env
    return dataclasses.replace(origin, clipped_rewards=clipped, n_actions=int(actions.n), frame_stack=frames.shape[0])


def _spec_of(env: gym.Env) -> dict[str, Any]:
    """Its `EnvSpec` as a dict, without the wrappers that `build_env` adds: those only check values and sum rewards."""
    if (spec := env.spec) is None:
        return {}
    wrappers = [vars(wrapper) for wrapper in spec.additional_wrappers]
    wrappers = [wrapper for wrapper in wrappers if not wrapper["entry_point"].startswith(build_env.__module__)]
    return vars(spec) | {"additional_wrappers": wrappers}


def _was_recorded_as(path: Path, origin: Origin) -> bool:
    if not path.is_file():
        return False
    sticky_actions = registered_options(origin.env_id).get("repeat_action_probability")
    try:
        with reading(path):
            stored = open_dataset(path).origin
            return is_same_recording(path, stored, origin, sticky_actions)
    except UserError:  # It is some other file, which `check_writable` protects.
        return False


def _step(envs: Envs, policy: _Policy) -> Chunk:
    """One row for each env."""
    observations, episode_starts = envs.observations, envs.episode_starts
    actions = np.asarray(policy(observations))
    next_observations, rewards, terminations, truncations, _ = envs.step(actions)
    has_next = np.ones(envs.num_envs, bool)
    return Chunk(observations, actions, rewards, next_observations, terminations, truncations, has_next, episode_starts)


def _record_clips(path: Path, envs: Envs, policy: _Policy, steps: int, origin: Origin, compression: str) -> Path:
    """One env's rows after another's. They are small enough to wait in memory. Returns where they were saved."""
    coding = new_coding(envs.single_observation_space.shape, compression)
    makers = [BlockMaker(coding) for _ in range(min(envs.num_envs, steps))]
    with tqdm(desc="recording", total=steps, unit=" steps", unit_scale=True, disable=None) as bar:
        for done in range(0, steps, envs.num_envs):
            for maker, row in zip(makers[: steps - done], rows_of(_step(envs, policy)), strict=False):
                maker.add(*row)
                bar.update()
    for maker in makers:
        maker.end_block()

    def save(path: Path) -> Path:
        with new_clips_file(path, origin, coding.shape, coding.codec) as writer:
            writer.add(block for maker in makers for block in maker.blocks)
            writer.end_section(coding.references.frames)
        return path

    try:
        return save(path)
    except NameTaken:  # Another job has taken the name meanwhile, and neither recording may be lost.
        return save(Path(tempfile.mkdtemp(prefix=path.name + "-", dir=path.parent), path.name))


def _robot_steps(envs: Envs, policy: _Policy, steps: int, episodes: int | None) -> Iterator[Step]:
    """Episode by episode. Each env has its share of `episodes`, since the first to end would be the short ones."""
    unfinished: list[list[Step]] = [[] for _ in range(envs.num_envs)]
    episodes_left = [len(range(env, episodes or steps * envs.num_envs, envs.num_envs)) for env in range(envs.num_envs)]
    is_discrete = isinstance(envs.single_action_space, gym.spaces.Discrete)
    while steps and any(episodes_left):
        rows = _step(envs, policy)
        observations, next_observations = flatten(rows.observations), flatten(rows.next_observations)
        actions = as_actions(rows.actions if is_discrete else rows.actions.astype(np.float32))
        for env in np.flatnonzero(episodes_left)[:steps].tolist():
            step = Step(
                observation={key: part[env] for key, part in observations.items()},
                action=actions[env],
                reward=rows.rewards[env],
                next_observation={key: part[env] for key, part in next_observations.items()},
                terminated=rows.terminations[env],
                truncated=rows.truncations[env],
                starts_episode=rows.episode_starts[env],
            )
            unfinished[env].append(step)
            has_ended = step.terminated or step.truncated
            steps -= 1
            episodes_left[env] -= int(has_ended)
            if has_ended or envs.num_envs == 1:  # A single env's steps are in order already, and need not wait.
                yield from unfinished[env]
                unfinished[env] = []
    for rest in unfinished:
        yield from rest
