"""Run the candidate, which is the code under test, through its framework's adapter.

The way in is `observe.observe`. Nothing here needs a reference value.
"""
