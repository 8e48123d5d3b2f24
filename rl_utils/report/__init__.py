"""Tables and plots from run folders, as a command: `python -m rl_utils.report --help`."""

__all__: list[str] = []
