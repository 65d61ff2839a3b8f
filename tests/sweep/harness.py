"""Run `gradoracle check planted` as a user would, and watch its processes."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from gradoracle._core.report import Verdict
from gradoracle._sweep.results import TaskResult

ROOT = Path(__file__).parents[2]
PATIENCE = 300


def result(op="sin", dtype="float32", order=1, verdict="pass", **more):
    """A result for tests of what is done with results."""
    more = {"mode": "reverse", "sample": "ragged", "seed": 0, **more}
    return TaskResult(op=op, dtype=dtype, order=order, verdict=Verdict(verdict), **more)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


def alive(pid):
    try:
        os.kill(pid, 0)
        stat = Path(f"/proc/{pid}/stat")
        return not stat.exists() or stat.read_text().rpartition(")")[2].split()[0] != "Z"
    except (ProcessLookupError, FileNotFoundError):
        return False


class Site:
    """A folder in which the planted adapter is installed."""

    def __init__(self, folder: Path):
        self.folder = folder
        info = folder / "planted-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text("Name: planted\nVersion: 1\n")
        (info / "entry_points.txt").write_text(
            "[gradoracle.adapters]\nplanted = tests.sweep.planted:Planted\n"
        )
        self.env = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)]),
            "PLANTED_PIDS": str(folder),
            "XDG_CACHE_HOME": str(folder.parent / "cache"),
        }

    def python(self, *arguments):
        return subprocess.Popen(
            [sys.executable, *arguments],
            cwd=self.folder,
            env=self.env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def start(self, options):
        return self.python(*f"-m gradoracle check planted --json out.json {options}".split())

    def finish(self, process):
        """The exit status, what was printed, and the JSON."""
        printed = process.communicate(timeout=PATIENCE)[0]
        assert (self.folder / "out.json").exists(), printed
        return process.returncode, printed, json.loads((self.folder / "out.json").read_text())

    def check(self, options):
        return self.finish(self.start(options))

    def pids(self, event):
        """The workers that have "started", or "hung"."""
        return [int(path.name.partition("-")[2]) for path in self.folder.glob(f"{event}-*")]
