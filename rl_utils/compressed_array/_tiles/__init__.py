"""The pool for images that are made of repeated parts. `pool.py` explains the scheme."""
