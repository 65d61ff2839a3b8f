"""Adapters: how gradoracle moves arrays into a framework and asks it for gradients.

Start with `base.Adapter`. Each framework has a file with its subclass and a table of its own
operators; PyTorch's and JAX's tables have their own files. Nothing here imports the rest of
gradoracle, so an adapter also runs in an interpreter that has only NumPy and its framework.
"""
