"""CompressedArray under other libraries' buffers: `sb3`, `torchrl`, `tianshou` and `d3rlpy`.

Each adapter imports only its own *host library*. They all take the same two options:

    pictures   the keys of the observations to compress. By default: every array of numbers with two axes of 16 or more.
    codec      as for a CompressedArray: "auto", "tiles", "residuals", or a byte codec such as "zstd3".
"""

__all__: list[str] = []
