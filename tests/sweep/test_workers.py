"""Real crashes, hangs and signals in the middle of a sweep."""

import os
import signal
import sys

import pytest

from gradoracle._core.folders import trim
from tests.sweep.harness import Site, alive, wait_until

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

OPTIONS = "--ops sin,cos,exp,sinh --dtypes float32"
EXPECTED = {
    **{("sin", sample): "pass" for sample in ("ragged", "scalar", "strided")},
    **{(op, sample): "pass" for op in ("cos", "exp") for sample in ("ragged", "strided")},
    **{("sinh", sample): "wrong" for sample in ("ragged", "scalar", "strided")},
    ("cos", "scalar"): "error",
    ("exp", "scalar"): "error",
}


def verdicts(data):
    return {(r["op"], r["sample"]): r["verdict"] for r in data["results"]}


def note(data, op):
    return next(r["notes"][0] for r in data["results"] if (r["op"], r["verdict"]) == (op, "error"))


def kill_the_hung_worker(site, process):
    (pid,) = wait_until(lambda: site.pids("hung") or (process.poll() is not None and [None]))
    assert pid, process.communicate()[0]
    os.kill(pid, signal.SIGKILL)
    return site.finish(process)


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


@pytest.fixture(scope="module")
def one_job(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("site"))
    return site, *kill_the_hung_worker(site, site.start(OPTIONS))


@pytest.mark.slow
def test_a_segfault_and_a_kill_cost_one_case_each(one_job):
    site, status, printed, data = one_job
    assert status == 1
    assert verdicts(data) == EXPECTED
    assert "SIGSEGV" in note(data, "cos") and "segfaults_on_scalars" in note(data, "cos")
    assert "SIGKILL" in note(data, "exp")
    assert "7 pass, 0 unsupported, 0 inconclusive, 3 wrong, 2 error" in printed
    assert len(site.pids("started")) == 3
    assert not any(map(alive, site.pids("started")))


@pytest.mark.exhaustive
def test_results_do_not_depend_on_the_number_of_jobs(site, one_job):
    _, _, data = kill_the_hung_worker(site, site.start(f"{OPTIONS} --jobs 2"))
    assert data == one_job[-1]


@pytest.mark.slow
def test_results_do_not_depend_on_dask(site, one_job):
    pytest.importorskip("distributed")
    program = (
        "import distributed, pathlib, sys\n"
        "with distributed.LocalCluster(n_workers=1, threads_per_worker=2, processes=False,"
        " protocol='tcp', host='127.0.0.1', dashboard_address='127.0.0.1:0') as cluster:\n"
        "    print('address', cluster.scheduler_address, flush=True)\n"
        "    import signal; signal.pause()"
    )
    with site.python("-c", program) as cluster:
        try:
            address = next(line for line in cluster.stdout if line.startswith("address")).split()[1]
            process = site.start(f"{OPTIONS} --scheduler {address}")
            status, _, data = kill_the_hung_worker(site, process)
            assert (status, data) == (1, one_job[-1])
            assert not any(map(alive, site.pids("started")))
            assert cluster.poll() is None
        finally:
            cluster.kill()


@pytest.mark.slow
def test_a_hang_costs_one_case(site):
    status, _, data = site.check("--ops exp --dtypes float32 --timeout 20")
    assert status == 1
    assert verdicts(data) == {key: v for key, v in EXPECTED.items() if key[0] == "exp"}
    assert note(data, "exp") == "timed out: no answer within 20 s"
    assert not any(map(alive, site.pids("started")))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_an_interruption_keeps_the_results_so_far(site, number):
    process = site.start("--ops sin,exp,sinh --dtypes float32 --junit out.xml")
    (pid,) = wait_until(lambda: site.pids("hung"))
    process.send_signal(number)
    status, printed, data = site.finish(process)
    assert status == 2
    assert {key for key in EXPECTED if key[0] == "sin"} <= set(verdicts(data))
    assert set(verdicts(data).values()) == {"pass"}
    assert data["stopped"].startswith("interrupted") and data["stopped"] in printed
    assert data["stopped"] in (site.folder / "out.xml").read_text()
    assert "Traceback" not in printed
    assert not alive(pid)


@pytest.mark.skipif(sys.platform != "linux", reason="the hung kernel holds the GIL")
def test_a_hung_worker_does_not_outlive_a_killed_parent(site):
    with site.start("--ops exp --dtypes float32") as process:
        (pid,) = wait_until(lambda: site.pids("hung"))
        assert alive(pid)
        process.kill()
    assert wait_until(lambda: not alive(pid))


def test_the_compile_cache_loses_its_oldest_files(tmp_path):
    for age in range(5):
        (tmp_path / str(age)).write_bytes(bytes(100))
        os.utime(tmp_path / str(age), (1000 - age, 1000 - age))
    trim(tmp_path, 250)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1"]
