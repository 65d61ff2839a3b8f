"""Give every gradient check in a pytest suite to gradoracle too, and compare verdicts and times.

    python -m benchmarks.suites [--every N] PATH [PYTEST OPTIONS]

The tests see only the answers of their own checker. Times are CPU times, without the imports.
"""

import argparse
import statistics
import time
from collections import Counter

import pytest

import gradoracle
from gradoracle._suites.calls import check, reason_of
from gradoracle._suites.redirect import redirected


class Comparison:
    """A pytest plugin that keeps a row for each call."""

    def __init__(self, every):
        self.every, self.test, self.is_warm = every, "", False
        self.rows, self.listed = [], 0

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        items[:] = items[:: self.every]

    def pytest_runtest_logstart(self, nodeid):
        self.test = nodeid

    def pytest_configure(self, config):
        self.config = config

    def pytest_runtest_logfinish(self):
        """List the calls on which the checkers differ, or with -v all."""
        reporter = self.config.pluginmanager.get_plugin("terminalreporter")
        for passes, verdict, ours, theirs, test, reason in self.rows[self.listed :]:
            if passes != (verdict == "pass") or reporter.verbosity > 0:
                own = f"own {'passes' if passes else 'fails'} ({theirs:.3f} s)"
                reporter.write_line(f"\n{verdict} ({ours:.3f} s), {own}: {test} {reason}")
        self.listed = len(self.rows)

    def compare(self, call):
        if not self.is_warm:
            self.is_warm = True
            warm_up(call)
        start = time.process_time()
        found = check(call)
        middle, passes = time.process_time(), False
        try:
            answer = call.run()
            passes = answer is not False
            return answer
        finally:
            seconds = middle - start, time.process_time() - middle
            verdict = "raises" if isinstance(found, Exception) else str(found.verdict)
            self.rows.append((passes, verdict, *seconds, self.test, reason_of(found)))

    def pytest_terminal_summary(self, terminalreporter):
        write = terminalreporter.line
        terminalreporter.section("gradoracle against the suite's own checker")
        for passes, word in (True, "passes"), (False, "fails"):
            counts = Counter(row[1] for row in self.rows if row[0] == passes)
            write(f"Its own checker {word} {counts.total()} calls; gradoracle: {dict(counts)}")
        if times := [row[2:4] for row in self.rows if row[0]]:
            ours, theirs = map(sum, zip(*times))
            ratios = [a / b for a, b in times]
            write(
                f"Those that it passes take {ours:.1f} s against {theirs:.1f} s: "
                f"{ours / theirs:.1f}× in all, {statistics.median(ratios):.1f}× for the median "
                f"call, {max(ratios):.0f}× at worst"
            )


def warm_up(call):
    """Let both checkers import what they need."""
    if call.checker.__name__ != "check_grads":
        import torch

        x = torch.arange(3.0, dtype=torch.float64, device="cpu").requires_grad_()
        call.checker(lambda x: x.softmax(0), x)
        gradoracle.gradcheck(lambda x: x.softmax(0), x)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--every", type=int, default=1, metavar="N", help="run every Nth test")
    options, for_pytest = parser.parse_known_args()
    comparison = Comparison(options.every)
    with redirected(comparison.compare):
        status = pytest.main(["--tb=no", *for_pytest], plugins=[comparison])
    return 0 if comparison.rows else status or 1


if __name__ == "__main__":
    raise SystemExit(main())
