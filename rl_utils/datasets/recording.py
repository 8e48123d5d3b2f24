"""Recording a policy into our own format."""

import dataclasses
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from os import PathLike
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from tqdm import tqdm

from rl_utils.datasets import _blocks, _file
from rl_utils.datasets._dataset import DEFAULT_STACK, Chunk
from rl_utils.datasets._file import FILE_COMPRESSION, NameTaken, check_writable, writing
from rl_utils.datasets._mapped import load
from rl_utils.datasets._origin import Origin, origin_of_spec, registered_options
from rl_utils.datasets._robots import file as robot_file
from rl_utils.datasets._robots.dataset import Step, as_actions
from rl_utils.envs import Envs
from rl_utils.envs.guard import build_env
from rl_utils.errors import UserError, notice
from rl_utils.observations import flatten

_Policy = Callable[[Any], np.ndarray]
_MOST_CHANNELS = 4  # A last axis that is so short holds colours, not a frame's columns.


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
    origin = dataclasses.replace(origin_of_env(make_env, env_id), recipe=recipe)
    with closing(Envs(make_env, env_id, num_envs, seed, asynchronous)) as envs:
        if not _is_like_atari(envs):
            _record_robot(Path(path).expanduser(), envs, policy, steps, episodes, Origin(env_id=env_id, recipe=recipe))
        elif episodes is None:
            record(path, envs, policy, steps, origin, compression=compression)
        else:
            raise UserError("Atari data is recorded by its number of steps, not of episodes")


def _is_like_atari(envs: Envs) -> bool:
    frames, actions = envs.single_observation_space, envs.single_action_space
    is_stack = len(frames.shape or ()) == 3 and frames.dtype == np.uint8 and frames.shape[2] > _MOST_CHANNELS
    return is_stack and isinstance(actions, gym.spaces.Discrete)


def _record_robot(path: Path, envs: Envs, policy: _Policy, steps: int, episodes: int | None, origin: Origin) -> None:
    if steps < 1 or (episodes is not None and episodes < 1):
        raise UserError(f"cannot record {steps} steps" if steps < 1 else f"cannot record {episodes} episodes")
    if origin.recipe and path.is_file():
        with suppress(UserError):  # It may be some other file, which `save` protects.
            if robot_file.RobotFile(path).origin == origin:
                notice(f"{path} was recorded with these settings already, and is reused")
                return
    played = _robot_steps(envs, policy, steps, episodes)
    robot_file.save(path, tqdm(played, "recording", None if episodes else steps, unit=" steps", disable=None), origin)
    scores = [score for score, _ in envs.pop_finished_games()]
    outcome = f"; its {len(scores)} whole episodes scored {np.mean(scores):.2f} on average" if scores else ""
    notice(f"recorded {len(robot_file.RobotFile(path)):,} transitions in {path}{outcome}")


def _robot_steps(envs: Envs, policy: _Policy, steps: int, episodes: int | None) -> Iterator[Step]:
    """Episode by episode. Env i plays episodes i, i + num_envs, ..., since the first to end would be the short ones."""
    unfinished: list[list[Step]] = [[] for _ in range(envs.num_envs)]
    wanted = [len(range(env, episodes or steps * envs.num_envs, envs.num_envs)) for env in range(envs.num_envs)]
    while steps and any(wanted):
        observations, starts = flatten(envs.observations), envs.episode_starts
        actions = np.asarray(policy(envs.observations))
        successors, rewards, terminations, truncations, _ = envs.step(actions)
        actions = actions if isinstance(envs.single_action_space, gym.spaces.Discrete) else actions.astype(np.float32)
        for env in [env for env, count in enumerate(wanted) if count][:steps]:
            obs, next_obs = (
                {key: part[env] for key, part in each.items()} for each in (observations, flatten(successors))
            )
            ends = terminations[env], truncations[env]
            unfinished[env].append(Step(obs, as_actions(actions)[env], rewards[env], next_obs, *ends, starts[env]))
            steps -= 1
            wanted[env] -= int(any(ends))
            if any(ends) or envs.num_envs == 1:
                yield from unfinished[env]
                unfinished[env] = []
    for rest in unfinished:
        yield from rest


def origin_of_env(make_env: Callable[..., gym.Env], env_id: str) -> Origin:
    with closing(build_env(make_env, env_id)) as env:
        return _read_origin(env)


def with_spaces(origin: Origin, envs: Envs) -> Origin:
    """The origin, with what the envs' spaces tell. Envs that no dataset could hold are refused."""
    frames, actions = envs.single_observation_space, envs.single_action_space
    if len(frames.shape or ()) != 3 or frames.dtype != np.uint8 or not isinstance(actions, gym.spaces.Discrete):
        raise UserError(f"a dataset holds uint8 stacks of frames and discrete actions, not {frames} and {actions}")
    return dataclasses.replace(origin, n_actions=int(actions.n), frame_stack=frames.shape[0])


def _read_origin(env: gym.Env) -> Origin:
    spec = env.spec
    wrappers = [vars(wrapper) for wrapper in spec.additional_wrappers] if spec else []
    # `build_env` adds wrappers of its own, which only check values and count scores.
    wrappers = [wrapper for wrapper in wrappers if not wrapper["entry_point"].startswith(build_env.__module__)]
    origin = origin_of_spec(vars(spec) | {"additional_wrappers": wrappers} if spec else {})
    clipped = origin.clipped_rewards
    while isinstance(env, gym.Wrapper) and clipped is None:  # a spec does not tell what a TransformReward does
        if isinstance(env, gym.wrappers.TransformReward):
            clipped = [env.reward(reward) for reward in (-5.0, 0.0, 5.0)] == [-1, 0, 1] or None
        env = env.env
    return dataclasses.replace(origin, clipped_rewards=clipped)


def record(
    path: str | PathLike[str],
    envs: Envs,
    policy: _Policy,
    steps: int,
    origin: Origin,
    *,
    compression: str = FILE_COMPRESSION,
) -> None:
    """Save `steps` whole transitions of a policy. A file that was made with the same recipe is kept and reused."""
    path, origin = Path(path).expanduser(), with_spaces(origin, envs)
    if steps < 1:
        raise UserError(f"cannot record {steps} steps")
    if origin.recipe and _was_recorded_as(path, origin):
        notice(f"{path} was recorded with these settings already, and is reused")
        return
    check_writable(path)

    coding = _file.coding(envs.single_observation_space.shape, compression)
    makers = [_blocks.BlockMaker(coding) for _ in range(min(envs.num_envs, steps))]
    with tqdm(desc="recording", total=steps, unit=" steps", unit_scale=True, disable=None) as bar:
        for done in range(0, steps, envs.num_envs):
            for maker, row in zip(makers[: steps - done], _blocks.rows_of(_step(envs, policy)), strict=False):
                maker.add(*row)
                bar.update()
    for maker in makers:
        maker.end_block()

    def save(path: Path) -> None:
        with writing(path, origin, coding.shape, coding.codec) as file:
            file.add(block for maker in makers for block in maker.blocks)
            file.end_section(coding.references.frames)

    try:
        save(path)
    except NameTaken:  # Another job has taken it meanwhile, and neither recording may be lost.
        path = Path(tempfile.mkdtemp(prefix=path.name + "-", dir=path.parent), path.name)
        save(path)
    scores = [score for score, _ in envs.pop_finished_games()]
    played = f"; its {len(scores)} whole games scored {np.mean(scores):.2f} on average" if scores else ""
    notice(f"recorded {steps:,} transitions in {path}{played}")


def _step(envs: Envs, policy: _Policy) -> Chunk:
    """One row for each env."""
    observations, episode_starts = envs.observations, envs.episode_starts
    actions = np.asarray(policy(observations))
    next_observations, rewards, terminations, truncations, _ = envs.step(actions)
    has_next = np.ones(envs.num_envs, bool)
    return Chunk(observations, actions, rewards, next_observations, terminations, truncations, has_next, episode_starts)


def _was_recorded_as(path: Path, origin: Origin) -> bool:
    try:
        return path.is_file() and _with_defaults(load(path).origin) == _with_defaults(origin)
    except UserError:  # it is some other file, which `check_writable` protects
        return False


def _with_defaults(origin: Origin) -> Origin:
    """A recording of format version 1 leaves unsaid the settings that it did not change."""
    own_sticky_actions = registered_options(origin.env_id).get("repeat_action_probability")
    return dataclasses.replace(
        origin,
        sticky_actions=own_sticky_actions if origin.sticky_actions is None else origin.sticky_actions,
        frame_stack=origin.frame_stack or DEFAULT_STACK,
        frames=origin.frames or "gymnasium",
        episodic_life=bool(origin.episodic_life),
        full_action_space=bool(origin.full_action_space),
    )
