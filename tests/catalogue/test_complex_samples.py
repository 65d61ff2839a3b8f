"""Complex samples reach the whole plane, and stored folders without that sample stay valid."""

import numpy as np
import pytest
from click.testing import CliRunner

from gradoracle._catalogue import catalogue
from gradoracle._core.samples import draw
from gradoracle.cli import main
from tests.fixtures.files import rewrite


@pytest.mark.parametrize(
    "name", [n for n, op in catalogue().items() if op.complex and op.elementwise]
)
def test_the_first_argument_reaches_all_quadrants(name):
    samples = draw(catalogue()[name], np.dtype(np.complex64))
    z = np.concatenate([s.inputs[0].ravel() for s in samples])
    assert {(1, 1), (1, -1), (-1, 1), (-1, -1)} <= set(zip(np.sign(z.real), np.sign(z.imag)))


@pytest.mark.parametrize(("release", "status"), [("0.2.0", 0), ("9.0.0", 1)])
def test_only_a_folder_of_an_early_release_may_lack_the_plane(release, status, tmp_path):
    command = ["fixtures", "write", str(tmp_path), "--ops", "log", "--dtypes", "complex64"]
    assert CliRunner().invoke(main, command).exit_code == 0
    (tmp_path / "log-complex64-plane.safetensors").unlink()
    for path in tmp_path.glob("*.safetensors"):
        rewrite(path, path, lambda about, _: about["versions"].update(gradoracle=release))
    assert CliRunner().invoke(main, [*command, "--check"]).exit_code == status
