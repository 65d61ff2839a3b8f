"""Kernels of a language model at real sizes, and what it costs to check them."""
