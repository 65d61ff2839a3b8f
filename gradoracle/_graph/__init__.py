"""Read JAX's traces as flat programs, recognise known functions in them, and run their steps.

The way in is `program.flatten`.
"""
