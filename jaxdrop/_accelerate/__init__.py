"""Reads a traced program, and rewrites its dropout and attention. It knows nothing of Flax."""
