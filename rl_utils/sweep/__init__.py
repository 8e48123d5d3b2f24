"""Sweeps, as a command: `python -m rl_utils.sweep --help`. Importing this does not import Ray."""

__all__: list[str] = []
