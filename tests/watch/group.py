"""A process group on this machine, whose ranks run the functions that a test names."""

import json
import os
import subprocess
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from importlib import import_module
from pathlib import Path

_SECONDS = 300
"""A rank that takes longer over one function is taken to hang."""


class Group:
    """The ranks stay for many tests, since starting them takes longer than most tests do."""

    def __init__(self, backend, size):
        self.backend, self.size, self.ranks = backend, size, []

    def _start(self):
        self.folder = tempfile.TemporaryDirectory()
        command = [sys.executable, "-m", __name__, self.backend, self.folder.name, str(self.size)]
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        options["env"] = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        options["cwd"] = Path(__file__).parents[2]
        self.ranks = [subprocess.Popen([*command, str(k)], **options) for k in range(self.size)]

    def run(self, function, *arguments):
        """Return each rank's result. Fail if one raises or hangs."""
        if not self.ranks:
            self._start()
        for rank in self.ranks:
            print(json.dumps([function.__module__, function.__name__, arguments]), file=rank.stdin)
            rank.stdin.flush()
        with ThreadPoolExecutor(self.size) as pool:
            try:
                lines = pool.map(lambda rank: rank.stdout.readline(), self.ranks, timeout=_SECONDS)
                return list(map(_result, lines))
            except BaseException:
                self.close()
                raise

    def close(self):
        for rank in self.ranks:
            rank.kill()
            rank.wait()
        self.ranks = []


def _result(line):
    assert line, "a rank has ended; see its stderr"
    return json.loads(line)[0]


def _serve(backend, folder, size, rank):
    import torch

    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    if backend == "nccl":
        torch.cuda.set_device(int(rank))
        torch.set_default_device("cuda")
    store, patience = f"file://{folder}/store", timedelta(seconds=_SECONDS)
    torch.distributed.init_process_group(backend, store, patience, int(size), int(rank))
    for line in sys.stdin:
        module, name, arguments = json.loads(line)
        try:
            result = getattr(import_module(module), name)(*arguments)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        print(json.dumps([result]), file=answers, flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
