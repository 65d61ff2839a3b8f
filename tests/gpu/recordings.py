"""Store what a kernel computed on one machine, and judge it on another.

A recording is a safetensors file with the output and the gradients. The inputs and the cotangent
are drawn again from a seed, and a checksum shows that they are the same.
"""

import hashlib
import json
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from gradoracle import Report
from gradoracle._core.case import Part
from gradoracle._watch.judge import define, judge
from gradoracle.adapters._torch_settings import narrowings
from tests.gpu.vendor_kernels import CASES, Case

VARIABLE = "GRADORACLE_TEST_RECORD"
"""It names the folder into which the test of the vendors' kernels records."""
FOLDER = Path(__file__).parent / "recorded"
"""The recordings that the repository keeps."""
MAX_KIBIBYTES = {"bfloat16": 260, "float16": 64, "float32": 128}
"""Larger results are not recorded. bfloat16 gets the most room, since models are trained in it."""


def _cotangent(output: torch.Tensor, seed: int) -> torch.Tensor:
    drawn = np.random.default_rng([seed, 1]).standard_normal(output.shape)
    return torch.tensor(drawn).to(output.dtype).to(output.device)


def _checksum(tensors: list[torch.Tensor]) -> str:
    numbers = (x.detach().cpu().double().numpy().tobytes() for x in tensors)
    return hashlib.sha256(b"".join(numbers)).hexdigest()


def record(case: Case, dtype: str, device: str, folder: Path, seed: int = 0) -> Path | None:
    """Run a kernel once and store its results, unless they are too large to keep."""
    inputs = case.inputs(dtype, seed, device)
    leaves = {f"gradient {k}": x for k, x in enumerate(inputs) if x.requires_grad}
    output = case.candidate(*inputs)
    cotangent = _cotangent(output, seed)
    gradients = torch.autograd.grad(output, list(leaves.values()), cotangent)
    results = {"output": output, **dict(zip(leaves, gradients))}
    if sum(y.nbytes for y in results.values()) > 1024 * MAX_KIBIBYTES[dtype]:
        return None
    # The machine that judges cannot see this one's flags, such as TF32 in cuDNN.
    allowed = [precision for precision, _ in narrowings(lambda: case.candidate(*inputs))]
    metadata = {
        "kernel": case.name,
        "dtype": dtype,
        "seed": str(seed),
        "checksum": _checksum([*inputs, cotangent]),
        "allowed": json.dumps(allowed),
        "device": torch.cuda.get_device_name() if device == "cuda" else device,
        "torch": str(torch.__version__),
    }
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{case.name.replace('/', '-')}-{dtype}.safetensors"
    save_file({key: y.detach().cpu().contiguous() for key, y in results.items()}, path, metadata)
    return path


def verify(path: Path) -> Report:
    """Judge a recording on the CPU, and again under what its flags allowed if it does not pass."""
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    results, seed = load_file(path), int(metadata["seed"])
    case = {case.name: case for case in CASES}[metadata["kernel"]]
    inputs = [x.detach() for x in case.inputs(metadata["dtype"], seed, "cpu")]
    cotangent = _cotangent(results["output"], seed)
    if _checksum([*inputs, cotangent]) != metadata["checksum"]:
        raise ValueError(f"{path} was recorded on other inputs than its seed now gives")
    wrt = [k for k, x in enumerate(inputs) if x.is_floating_point()]
    got = {Part(0, "reverse", "value", output=0): results["output"]}
    got |= {Part(1, "reverse", "input", k): results[f"gradient {k}"] for k in wrt}
    names = [f"input {k}" for k in range(len(inputs))]
    for precision in [None, *json.loads(metadata["allowed"])]:
        defined = define(case.reference, case.name, inputs, wrt=wrt, precision=precision)
        if (report := judge(defined, names, [[cotangent]], got).report).ok:
            break
    return report
