"""One file a framework. Each imports only the standard library, NumPy, its framework and `base`."""
