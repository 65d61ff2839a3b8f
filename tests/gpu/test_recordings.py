"""The bound holds for what real GPUs computed, as `python -m benchmarks.gpu --record` stored it."""

from dataclasses import replace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from benchmarks.fused.hardware import round_mantissa
from benchmarks.planting import planted
from tests.gpu.recordings import FOLDER, record, verify
from tests.gpu.vendor_kernels import CASES
from tests.kernels import tampered

KERNELS = {case.name: case for case in CASES}
KEPT = [pytest.param(path, id=path.stem) for path in sorted(FOLDER.rglob("*.safetensors"))]
NONE_KEPT = [pytest.mark.gpu, pytest.mark.skip(reason="no GPU has made recordings yet")]


@pytest.mark.slow
@pytest.mark.parametrize("path", KEPT or [pytest.param(None, marks=NONE_KEPT)])
def test_a_recording_of_a_gpu_passes(path):
    report = verify(path)
    assert report.ok, str(report)


@pytest.mark.parametrize("name", ["cublas/linear", "aten/cross_entropy"])
def test_a_recording_tells_a_sound_kernel_from_a_faulty_one(name, tmp_path):
    case = KERNELS[name]
    assert verify(record(case, "bfloat16", "cpu", tmp_path)).ok
    faulty = replace(case, candidate=planted(case.candidate, 1.1))
    (found,) = verify(record(faulty, "bfloat16", "cpu", tmp_path)).findings
    assert (found.wrt, found.cause) == (0, "scale")


def test_narrow_products_pass_only_if_the_recorded_flags_allowed_them(tmp_path):
    case = KERNELS["cublas/linear"]
    case = replace(case, candidate=tampered(case.candidate, lambda g: round_mantissa(g, 10)))
    assert not verify(record(case, "float32", "cpu", tmp_path)).ok
    torch.set_float32_matmul_precision("medium")
    try:
        path = record(case, "float32", "cpu", tmp_path)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert verify(path).ok


def test_a_recording_of_other_inputs_is_refused(tmp_path):
    path = record(KERNELS["aten/softmax"], "bfloat16", "cpu", tmp_path)
    with safe_open(path, "pt") as file:
        metadata = file.metadata() | {"seed": "1"}
    save_file(load_file(path), changed := tmp_path / "changed.safetensors", metadata)
    with pytest.raises(ValueError, match="recorded on other inputs"):
        verify(changed)
