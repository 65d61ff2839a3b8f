"""Differentiate a jax.numpy function to any order, under rules that keep their accuracy.

The way in is `definition.trace`.
"""
