"""Run the candidate, which is the code under test, through its framework's adapter.

The way in is `runs.run_candidate`. Nothing here needs JAX or a reference value.
"""
