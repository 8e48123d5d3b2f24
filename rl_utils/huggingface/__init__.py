"""Pushing a run to the Hugging Face Hub, and pulling a model or a dataset from it."""

from rl_utils.huggingface._pull import pull_dataset, pull_from_hub
from rl_utils.huggingface._push import push_to_hub

__all__ = ["pull_dataset", "pull_from_hub", "push_to_hub"]
