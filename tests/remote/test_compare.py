"""`compare` through another interpreter, and candidates named by strings."""

import sys
import venv
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import gradoracle
from gradoracle._remote.process import WorkerDied

KERNELS = Path(__file__).with_name("kernels.py")
X = np.array([0.5, -0.25, 1.5])


def cube(x):
    return x**3


@pytest.fixture(scope="module")
def torch_there():
    pytest.importorskip("torch")
    return gradoracle.adapter("torch", python=sys.executable)


@pytest.fixture(params=[None, sys.executable], ids=["here", "there"])
def numpy(request):
    return gradoracle.adapter("numpy", python=request.param)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float64, np.complex64])
def test_the_report_is_the_same_as_in_process(torch_there, dtype):
    strided = np.linspace(-1, 1, 12).astype(dtype).reshape(3, 4).T[::2]
    here, there = (
        gradoracle.compare("sin", [strided], framework=framework, order=2, mode="both")
        for framework in ("torch", torch_there)
    )
    assert there.ok, there
    assert there.to_dict() == here.to_dict()


def test_parameters_cross(torch_there):
    x, params = np.linspace(-1, 1, 24).reshape(2, 3, 4), {"axis": (0, 2), "keepdims": True}
    assert gradoracle.compare("sum", [x], framework=torch_there, params=params).ok


def test_a_composed_operator_is_still_named_as_one(torch_there):
    here, there = (
        gradoracle.compare("cbrt", [[0.5, 2.0]], framework=each) for each in ("torch", torch_there)
    )
    assert there.notes == here.notes and here.notes


def test_a_refusal_is_unsupported(torch_there):
    report = gradoracle.compare("gammainc", [[2.5], [1.5]], framework=torch_there)
    assert report.verdict == "unsupported"


def test_the_reproducer_names_the_interpreter(torch_there):
    report = gradoracle.compare("sin", [X], framework=torch_there, candidate="torch:sinh")
    assert report.verdict == "wrong"
    assert f"python={sys.executable!r}" in report.reproducer


def test_a_function_cannot_cross(torch_there):
    with pytest.raises(TypeError, match=r"cannot pass to .*candidate='file\.py:function'"):
        gradoracle.compare("sin", [X], framework=torch_there, candidate=lambda x: x.sin())


def test_a_parameter_that_is_not_data_cannot_cross(torch_there):
    with pytest.raises(TypeError, match="is not plain data"):
        gradoracle.compare(
            lambda x, *, f: f(x), [X], framework=torch_there, candidate="a:b", params={"f": cube}
        )


def test_a_candidate_in_a_file(numpy, monkeypatch):
    monkeypatch.chdir(KERNELS.parent)  # After the worker has started.
    sound, faulty = "kernels.py:cube_pair", ("kernels.py:cube", "kernels.py:doubled_backward")
    assert gradoracle.compare(cube, [X], framework=numpy, candidate=sound).ok
    assert gradoracle.compare(cube, [X], framework=numpy, candidate=faulty).verdict == "wrong"


def test_a_candidate_in_a_module(numpy, monkeypatch):
    monkeypatch.chdir(KERNELS.parents[2])
    candidate = "tests.remote.kernels:cube_pair"
    assert gradoracle.compare(cube, [X], framework=numpy, candidate=candidate).ok


def test_a_file_sees_its_neighbours_and_is_read_again_once_changed(numpy, tmp_path):
    (tmp_path / "cube_neighbour.py").write_text("def cube(x): return x**3\n")
    verdicts = []
    for factor in (2, 3):
        (tmp_path / "pair.py").write_text(
            f"from cube_neighbour import cube\npair = cube, lambda v, x: {factor} * v * x**2\n"
        )
        report = gradoracle.compare(
            cube, [X], framework=numpy, candidate=f"{tmp_path}/pair.py:pair"
        )
        verdicts.append(report.verdict)
    assert verdicts == ["wrong", "pass"]


@pytest.mark.parametrize(
    ("candidate", "error", "message"),
    [
        ("kernels.cube", ValueError, "'module:function' or 'file.py:function'"),
        ("kernels.py:", ValueError, "must have the form 'module:function'"),
        ("absent.py:cube", FileNotFoundError, "absent.py"),
        ("absent_module:cube", ModuleNotFoundError, "absent_module"),
        ("math:cube", ValueError, "math defines no 'cube'"),
        ("math:pi", TypeError, "is float, not a function"),
    ],
)
def test_a_bad_candidate_is_named(numpy, candidate, error, message):
    with pytest.raises(error, match=message):
        gradoracle.compare(cube, [X], framework=numpy, candidate=candidate)


def test_a_bad_interpreter_is_named(tmp_path):
    plain, junk = tmp_path / "plain", tmp_path / "junk"
    plain.touch()
    junk.write_bytes(b"\x00\x01")
    junk.chmod(0o755)
    for python, message in [
        (tmp_path / "absent", "does not exist"),
        ("", "does not exist"),
        (tmp_path, "is a directory"),
        (plain, "is not executable"),
        (junk, "cannot run"),
    ]:
        with pytest.raises(ValueError, match=message):
            gradoracle.adapter("numpy", python=python)
    with pytest.raises(TypeError, match="must be the path of an interpreter"):
        gradoracle.adapter("numpy", python=3)
    with pytest.raises(ValueError, match="CPU only"):
        gradoracle.adapter("numpy", python=sys.executable, device="cuda")


def test_an_interpreter_needs_numpy_and_the_framework_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    venv.create(tmp_path, symlinks=True)
    python = tmp_path / "bin" / "python"
    with pytest.raises(WorkerDied, match="NumPy is not installed there"):
        gradoracle.adapter("numpy", python=python)
    (packages,) = tmp_path.glob("lib/*/site-packages")
    for path in Path(np.__file__).parents[1].glob("numpy*"):
        (packages / path.name).symlink_to(path)
    for name in ("jax", "torch"):  # Our adapters' files have these names, and must not answer.
        with pytest.raises(ModuleNotFoundError, match=f"^{name} is not installed in {python};"):
            gradoracle.adapter(name, python=python)
    bare = gradoracle.adapter("numpy", python=python)
    assert gradoracle.compare(cube, [X], framework=bare, candidate=f"{KERNELS}:cube_pair").ok


def test_loading_a_file_keeps_the_order_of_imports(tmp_path, monkeypatch):
    (tmp_path / "pair.py").write_text(
        "import numpy as np\nsine = np.sin, lambda v, x: v * np.cos(x)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    name = f"{tmp_path}/pair.py:sine"
    assert gradoracle.compare("sin", [[0.5]], candidate=name, framework="numpy").ok
    assert sys.path[0] == str(tmp_path)
