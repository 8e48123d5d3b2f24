"""The pool for rendered scenes and cameras. `pool.py` explains the scheme."""
