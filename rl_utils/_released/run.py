"""The calls of `Run` that only released scripts make. They work on its private parts."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium as gym

from rl_utils._display.terminal import script_of
from rl_utils._released import by_name
from rl_utils.envs import Envs
from rl_utils.errors import UserError, notice, one_line
from rl_utils.models import save_model


class ReleasedCalls:
    """Scripts of the first release give `make_env` and `evaluate` to `Run`, and their loop is a generator.

    Those of the second own their loop, and evaluate by playing a file. Neither says which file it is.
    """

    def _serve_released(
        self: Any, make_env: Callable[..., gym.Env] | None, evaluate: Callable[..., Any] | None
    ) -> Path | None:
        """Returns the script: the file of `evaluate`, or else the one that called `Run(...)`."""
        self._make_env = make_env
        self._play = by_name.play_by_name(self._args, make_env, evaluate) if make_env and evaluate else None
        caller = Path(sys._getframe(2).f_code.co_filename)
        return script_of(evaluate) if evaluate else caller.resolve() if caller.is_file() else None

    def _end_released(self: Any) -> None:
        if self._play:
            self.upload(self._play)

    @contextmanager
    def evaluating(self: Any) -> Iterator[tuple[Path, dict[str, Any]]]:
        """Write the model to a file for the block to play, and then log the scores that it gave to `record`.

        The second value holds `device`, `capture_video`, `video_path` and `watch`, for a script's `evaluate`.
        """
        candidate, written = self.dir / "candidate.partial", True
        try:
            with self._evaluation() as output:
                try:
                    save_model(self._saver.model, candidate)
                except OSError as error:
                    notice(f"warning: the evaluation at step {self.step:,} was skipped: {one_line(error)}")
                    written = False
                yield candidate, {"device": self.device, **output}
        except UserError:
            if written:
                raise
            self._schedule.evaluations.append((self.step, -math.inf))  # It failed for want of the file: skip it.
        finally:
            candidate.unlink(missing_ok=True)

    def make_envs(self: Any, for_training: bool = True) -> Envs:
        """`--num-envs` envs from `make_env`, whose parameters receive the flags of the same names."""
        if self._make_env is None:
            raise TypeError("run.make_envs() needs Run(args, make_env, evaluate); make an Envs yourself instead")
        args = self._args
        make_env = by_name.bind_flags(self._make_env, args)
        envs = self.closing(Envs(make_env, args.env_id, args.num_envs, args.seed, args.async_envs))
        if for_training:
            self._envs = envs
        return envs

    def loop(self: Any, state: dict[str, Any], model: Any) -> Iterator[range]:
        """The whole loop, as a generator that yields `steps` for each iteration."""
        if self._play is None:
            raise TypeError("run.loop() needs Run(args, make_env, evaluate); write the loop yourself instead")
        return self._iterations(state, model)

    def _iterations(self: Any, state: dict[str, Any], model: Any) -> Iterator[range]:
        self.resume(state, model=model, envs=self._envs, buffer=state.get("buffer"))
        if not self.finished and getattr(self._args, "learning_starts", 0) >= self._args.schedule()[0]:
            notice("warning: --learning-starts is not below --total-timesteps, so this run will make no update")
        while True:
            if self.evaluation_due:
                with self.evaluating() as (model_path, output):
                    self.record(self._play(model_path, **output))
            if self.checkpoint_due:
                self.save()
            if self.done:
                return
            yield self.steps
            self.advance()
