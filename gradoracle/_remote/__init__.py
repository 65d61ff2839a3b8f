"""Call functions in a worker process, where a crash or a hang cannot harm the caller.

The way in is `pool.Worker`. Sweeps and the bench use it, and so does `client.Remote`, the adapter
for a framework in another interpreter. `process` manages one process, `worker` is the script that
runs in it, and `wire` is the message format. The last two need only NumPy and Python 3.9.
"""
