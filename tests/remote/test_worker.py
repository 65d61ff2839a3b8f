"""A worker's life: what it may print, how it may die, and that it never outlives its parent."""

import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import gradoracle
from gradoracle._remote.process import WorkerDied
from gradoracle.adapters.base import Data, Job

KERNELS = Path(__file__).with_name("kernels.py")


def start():
    return gradoracle.adapter("numpy", python=sys.executable)


def call(adapter, name, x=2.0, **params):
    pair = (f"{KERNELS}:{name}", f"{KERNELS}:cube_backward")
    return adapter.evaluate(Job(pair, [Data(np.array(x), "float64")], params))[0].values


def eventually(condition):
    deadline = time.monotonic() + 120  # Reached only by a test that fails.
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] in "ZX"
    except OSError:
        try:
            os.kill(pid, 0)
        except ProcessLookupError:
            return True
        return False


def recorded_ids(record):
    eventually(record.exists)
    return list(map(int, record.read_text().split()))


@pytest.fixture(scope="module")
def worker():
    return start()


def test_printing_cannot_corrupt_the_exchange(worker, capsys):
    assert call(worker, "noisy") == 2
    assert "after a flood\nfrom C" in capsys.readouterr().err
    assert call(worker, "cube") == 8
    assert capsys.readouterr().err == ""


def test_printing_at_start_up_cannot_either(tmp_path):
    wrapper = tmp_path / "a python"
    wrapper.write_text(f'#!/bin/sh\necho GOR1 welcome\nexec "{sys.executable}" "$@"\n')
    wrapper.chmod(0o755)
    assert call(gradoracle.adapter("numpy", python=wrapper), "cube") == 8


def test_the_worker_loads_none_of_our_dependencies(worker):
    names = ["numpy", "jax", "scipy", "ml_dtypes", "safetensors", "rich"]
    assert call(worker, "has_loaded", modules=names).tolist() == [1, 0, 0, 0, 0, 0]


def test_an_exception_arrives_with_its_traceback_and_leaves_no_state_behind(worker):
    before = call(worker, "pid")
    with pytest.raises(ZeroDivisionError, match="KernelError: no such lane") as caught:
        call(worker, "fail")
    assert 'raise KernelError("no such lane")' in caught.value.__notes__[0]
    assert call(worker, "pid") != before


def test_a_refusal_spares_the_worker(worker):
    before = call(worker, "pid")
    with pytest.raises(gradoracle.Unsupported, match="no gradients of its own"):
        worker.evaluate(Job("sin", [Data(np.array(1.0), "float64")], {}))
    assert call(worker, "pid") == before


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        ("segfault", r"(?s)killed by signal 11 .*about to crash.*in segfault"),
        ("fork_and_exit", "exited with status 3"),
        ("garble", "sent no valid reply"),
    ],
)
def test_a_death_is_one_clear_error_and_the_next_call_works(worker, kernel, message):
    before = int(call(worker, "pid"))
    with pytest.raises(WorkerDied, match=message):
        call(worker, kernel)
    assert has_ended(before)
    assert call(worker, "cube") == 8


def test_a_worker_killed_while_idle_costs_nothing(worker):
    pid = int(call(worker, "pid"))
    os.kill(pid, signal.SIGKILL)
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    assert call(worker, "cube") == 8


def test_threads_get_their_own_answers(worker):
    with ThreadPoolExecutor(8) as pool:
        cubes = list(pool.map(lambda n: float(call(worker, "cube", float(n))), range(200)))
    assert cubes == [n**3 for n in range(200)]


def test_a_worker_outlives_the_thread_that_started_it():
    with ThreadPoolExecutor(1) as pool:
        adapter = pool.submit(start).result()
        pid = pool.submit(call, adapter, "pid").result()
    assert call(adapter, "pid") == pid


def test_dropping_the_adapter_ends_the_worker_and_frees_its_descriptors():
    gc.collect()
    before = len(os.listdir("/dev/fd"))
    adapter = start()
    pid = int(call(adapter, "pid"))
    del adapter
    assert has_ended(pid)
    assert len(os.listdir("/dev/fd")) == before


def test_an_interrupt_ends_a_hung_worker(worker, tmp_path):
    record = tmp_path / "ids"

    def interrupt():
        eventually(record.exists)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            call(worker, "hang", record=str(record))
    finally:
        signal.signal(signal.SIGUSR1, previous)
    eventually(lambda: all(map(has_ended, recorded_ids(record))))
    assert call(worker, "cube") == 8


PARENT = """
import os, sys
from tests.remote.test_worker import call, start

adapter = start()
first = call(adapter, "pid")
done, tell = os.pipe()
if not os.fork():  # This child gets a worker of its own, and lives on after its parent.
    print(call(adapter, "pid") != first, flush=True)
    os.write(tell, b".")
    sys.stdin.read()
    sys.exit()
os.read(done, 1)
print(call(adapter, "pid") == first, flush=True)
call(adapter, "hang", record=sys.argv[1])
"""


def test_a_hung_worker_and_its_children_end_with_a_killed_parent(tmp_path):
    record, pipe = tmp_path / "ids", subprocess.PIPE
    command = [sys.executable, "-c", PARENT, record]
    with subprocess.Popen(command, cwd=KERNELS.parents[2], stdin=pipe, stdout=pipe) as parent:
        try:
            assert [parent.stdout.readline() for _ in range(2)] == [b"True\n"] * 2
            ids = recorded_ids(record)
            assert not any(map(has_ended, ids))
        finally:
            parent.kill()
        eventually(lambda: all(map(has_ended, ids)))


def test_a_copy_for_another_process_has_a_worker_of_its_own(worker):
    copy = pickle.loads(pickle.dumps(worker))
    assert call(copy, "pid") != call(worker, "pid")
