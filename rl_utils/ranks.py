"""One run in several processes, as `torchrun` starts them. With a single process, nothing here changes a value."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from rl_utils.errors import UserError, one_line

__all__ = ["average_gradients", "count", "gather"]


def count() -> int:
    """How many ranks the run has."""
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


def _are_joined() -> bool:
    return dist.is_available() and dist.is_initialized()


@contextmanager
def explaining_losses() -> Iterator[None]:
    """Around a collective operation, which fails as soon as another rank has gone."""
    try:
        yield
    except RuntimeError as error:
        cause = one_line(error)[:200]
        raise UserError(f"another rank has stopped ({cause}); the last checkpoint is untouched") from error


def gather(rows: torch.Tensor) -> torch.Tensor:
    """The rows of all ranks, one rank's after another's, with no gradient. Each rank must give as many."""
    if not _are_joined():
        return rows
    parts = [torch.empty_like(rows, memory_format=torch.contiguous_format) for _ in range(dist.get_world_size())]
    with explaining_losses():
        dist.all_gather(parts, rows.detach().contiguous())
    return torch.cat(parts)


def average_gradients(weights: Iterable[torch.Tensor]) -> None:
    """Replace each gradient by its mean over the ranks, which is the gradient of the joined batch's mean loss."""
    if not _are_joined():
        return
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    flat = torch.cat([gradient.reshape(-1) for gradient in gradients])  # One message is quicker than many.
    with explaining_losses():
        dist.all_reduce(flat)
    flat /= dist.get_world_size()
    for gradient, mean in zip(gradients, flat.split([gradient.numel() for gradient in gradients]), strict=True):
        gradient.copy_(mean.view(gradient.shape))
