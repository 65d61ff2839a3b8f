"""One command that tests the GPU path and times it. Start reading at `__main__.py`."""
