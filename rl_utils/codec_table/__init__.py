"""Which compression suits your observations? Run `python -m rl_utils.codec_table --help`."""

__all__: list[str] = []
