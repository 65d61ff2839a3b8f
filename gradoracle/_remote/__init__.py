"""Run an adapter in another interpreter. `wire` and `worker` need only NumPy, and run there."""
