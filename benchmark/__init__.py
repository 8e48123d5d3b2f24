"""Measurements beside other libraries. Run them from the repository root, as `python -m benchmark.NAME`."""
