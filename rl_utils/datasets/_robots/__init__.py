"""Data with named cameras and states, and any actions. `dataset.py` is what the readers beside it share."""
