"""Judging, diagnosis and the report. Nothing here needs JAX or a framework."""
