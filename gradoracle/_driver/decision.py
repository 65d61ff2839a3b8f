"""`Decision`: what the hypotheses have so far made of a candidate's results."""

import numpy as np

from gradoracle._candidate.results import Result, Results
from gradoracle._core.answers import Question, Target
from gradoracle._core.precision import Precision
from gradoracle._core.report import Verdict
from gradoracle._driver.hypotheses import Hypothesis
from gradoracle._judge.coverage import conclude
from gradoracle._judge.judge import Judgement, new_summary, target_for
from gradoracle._judge.summary import Summary


class Decision:
    """Every result starts in doubt, and is settled by the first hypothesis that explains it."""

    def __init__(self, results: Results) -> None:
        self.results = results
        self.doubts = dict.fromkeys(results.arrays, Verdict.WRONG)
        """The results that have not passed, each with the verdict that it would now get."""
        self.summaries: dict[Result, Summary] = {}
        """Each under the hypothesis that it passed, or else the last one that could pass it."""
        self.precision = results.case.claimed
        """That of the last hypothesis that could pass a result."""
        self.device = "cpu"
        self.notes: list[str] = []
        """Notes on the arithmetic that was assumed, for a report that does not pass."""
        self.sources: list[str] = []
        """Notes on where targets come from, if not from the oracle."""
        self.is_provisional = self.is_overruled = False
        self.is_small = not results.case.device
        """Whether every summary's window is its whole target, from the oracle's full effort."""
        self._needs_whole = False

    def question(self, precision: Precision, *, thorough: bool) -> Question:
        """Ask about the parts in doubt, and first about the places where they were worst."""
        windows = {r.part: self.summaries[r].window for r in self.doubts if r in self.summaries}
        places = {part: window.place if window else () for part, window in windows.items()}
        return Question(precision, thorough, places or None, self._needs_whole)

    def take(self, hypothesis: Hypothesis, judgement: Judgement) -> None:
        """Settle what a hypothesis explains."""
        if hypothesis.verdict is not Verdict.PASS:
            for result, summary in judgement.summaries.items():
                # The wider bound must still check most elements, or passing it would mean nothing.
                most = min(summary.size, self.summaries[result].checked // 2 + 1)
                if summary.passes and summary.checked >= most:
                    self.doubts[result] = hypothesis.verdict
            return
        if not self.summaries or judgement.device != "cpu":
            self.device = judgement.device
        self.precision, self.is_provisional = hypothesis.precision, judgement.provisional
        self.is_small &= not (judgement.provisional or judgement.partial)
        # The oracle answers whole if one piece can excuse another, and must then go on doing so.
        self._needs_whole = not judgement.partial
        for result, summary in judgement.summaries.items():
            if summary.seen < summary.size:  # It stopped at a failure, so keep the whole counts.
                summary.counts = self.summaries[result].counts | summary.counts
                summary.seen = summary.size
            self.summaries[result] = summary
        unsure = set()
        if judgement.provisional:  # More runs may also settle what was too little checked.
            checks, _ = conclude(self.results, self.summaries, {})
            unsure = {check._part for check in checks if check.verdict is Verdict.INCONCLUSIVE}
        self.doubts = {
            result: Verdict.WRONG
            for result, summary in self.summaries.items()
            if result.part in unsure or not summary.passes
        }

    def overrule(self, targets: dict[Result, Target], sources: list[str]) -> None:
        """Judge some results against other targets than the oracle's, whatever comes of it."""
        for result, target in targets.items():
            self.summaries[result] = self._summary(result, target)
        self.doubts = {
            result: Verdict.WRONG if result in targets else self.doubts[result]
            for result in self.results.arrays
            if (not self.summaries[result].passes if result in targets else result in self.doubts)
        }
        self.is_overruled, self.sources = bool(targets), sources

    def excuse(self, targets: dict[Result, Target]) -> None:
        """Settle the results that pass against these wider targets."""
        for result, target in targets.items():
            if (summary := self._summary(result, target)).passes:
                self.summaries[result] = summary
                del self.doubts[result]

    @np.errstate(all="ignore")
    def _summary(self, result: Result, target: Target) -> Summary:
        summary = new_summary(self.results, result)
        summary.add(result.got, target_for(self.results.case, result, target))
        return summary
