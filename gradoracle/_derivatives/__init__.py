"""Differentiate a definition (an operator written in jax.numpy) to any order, without cancellation.

The way in is `definition.trace`. `rewrite` swaps JAX's derivative rules for those in `rules`, and
`nesting` applies reverse and forward mode to the result, once for each order.
"""
