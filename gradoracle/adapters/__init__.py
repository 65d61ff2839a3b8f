"""Adapters: how gradoracle moves arrays into a framework and asks it for gradients.

Start with `base.Adapter`. Each framework has one file with its subclass, such as `mlx.py`, and one
with the table of its own operators, such as `_mlx_operators.py`. Nothing here imports the rest of
gradoracle, so an adapter also runs in an interpreter that has only NumPy and its framework.
"""
