"""Single-file reinforcement learning scripts with losslessly compressed experience buffers."""
