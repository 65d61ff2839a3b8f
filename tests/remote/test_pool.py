"""Any function can run on the workers that sweeps use."""

import pytest

from gradoracle._remote.pool import Worker, run_batches
from gradoracle._remote.process import WorkerDied


def test_a_hang_and_a_crash_cost_one_call_each():
    worker = Worker()
    with pytest.raises(TimeoutError):
        worker.call("signal:pause", timeout=0.01)
    with pytest.raises(WorkerDied) as caught:
        worker.call("os:_exit", 7)
    assert caught.value.status == 7
    assert worker.call("math:sqrt", 9, timeout=1e300) == 3
    worker.stop()
    with pytest.raises(ChildProcessError):
        worker.call("math:sqrt", 9)


def test_a_batch_stays_on_one_worker():
    def run(worker, task):
        return task[0], worker.call("os:getpid")

    workers = [Worker(), Worker()]
    found = list(run_batches(run, [["a1", "a2"], ["b1", "b2", "b3"], ["c1"]], workers))
    assert (len(found), len(set(found))) == (6, 3)
    assert not any(worker.running for worker in workers)


def test_an_exception_ends_the_run():
    workers = [Worker()]
    with pytest.raises(ValueError, match=r"math domain error|nonnegative"):
        list(run_batches(lambda worker, x: worker.call("math:sqrt", x), [[4, -1, 9]], workers))
    assert not workers[0].running
