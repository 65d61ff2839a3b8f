"""Measure how often a faulty kernel's report gives a true cause.

    python -m benchmarks.causes

The true causes are model-labelled, from each kernel's source. A trial counts if the first finding
has one of them. `formula` counts only where a constant or a factor is wrong, never for a lost term.
"""

from benchmarks.accuracy import CORPORA, verdict_of
from benchmarks.kernels.toolkit import Case

_VARIANTS = {
    "precision": "half_accumulator float32_cast float32_statistics quotient_in_bfloat16 "
    "lse_in_bfloat16 tf32_operands half_precision_carry",
    "missing-term": "mean_term_dropped projection_dropped constant_norm product_term_dropped "
    "constant_sigmoid constant_normaliser smoothing_dropped mask_off_by_one last_row_skipped "
    "tile_edge_mask state_gradient_not_carried partial_chunk_dropped vocabulary_tail_dropped "
    "z_loss_dropped leftover_row_dropped norm_treated_as_constant",
    "missing-term region": "last_block_skipped last_token_skipped split_k_tail_dropped",
    "missing-term missing-sum": "duplicates_overwritten scatter_overwrites",
    "missing-sum": "group_sum_missing",
    "formula": "eps_outside_root eps_dropped half_missing tanh_derivative gelu/third_digit "
    "beta_dropped wrong_power eps_in_second_derivative eps_in_denominator default_eps stale_rstd "
    "softcap_derivative_missing chunk_decay_off_by_one per_chunk_normaliser stale_padding_rows "
    "gates_not_renormalised decay_not_shifted eps_under_root",
    # One term has the wrong weight, which the detail of `missing-term` says too.
    "formula missing-term": "n_minus_one smoothing_n_minus_one",
    "input-range": "early_threshold floor_for_trunc delta_dropped huber/third_digit",
    "scale": "ignored_rows_counted huber/n_minus_one",
    "non-finite": "exp_overflow",
    "missing": "divisor_gradient_dropped",
    "nan-at-zero-cotangent": "nan_at_zero_cotangent",
    "layout": "strides_ignored",
}
TRUE_CAUSES = {name: key.split() for key, names in _VARIANTS.items() for name in names.split()}


def cause_of(case: Case, dtype: str) -> tuple[str, bool]:
    """The cause that a faulty kernel gets, and whether it is a true one."""
    report = verdict_of(case, dtype, seed=0)
    cause = report.findings[0].cause if report.findings else report.verdict
    return cause, cause in (TRUE_CAUSES.get(case.name) or TRUE_CAUSES[case.name.split("/")[1]])


def score(corpus: str) -> None:
    trials = [(case, dtype) for case in CORPORA[corpus] if case.faulty for dtype in case.dtypes]
    results = [cause_of(*trial) for trial in trials]
    for (case, dtype), (cause, true) in zip(trials, results):
        if not true:
            print(f"{case.name} in {dtype}: {cause}")
    count = sum(true for _, true in results)
    print(f"{corpus}: {count} of {len(trials)} trials get a true cause ({count / len(trials):.0%})")


if __name__ == "__main__":
    for name in ("single", "fused"):
        score(name)
