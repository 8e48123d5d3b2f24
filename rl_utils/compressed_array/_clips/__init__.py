"""The pool that keeps runs of frames behind a byte codec. `pool.py` explains the scheme."""
