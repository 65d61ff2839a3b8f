"""Take docs/report.png, the picture of a sweep's web page. It needs playwright and Chromium."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

OPERATORS = (
    "arcsinh,cross_entropy,cumsum,gammaln,gelu,hardsigmoid,layer_norm,logaddexp,logcumsumexp,"
    "matmul,mish,power,relu,rms_norm,sigmoid,silu,sinc,softmax,softplus,tanh"
)

with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
    file = Path(folder, "report.html")
    sweep = f"check torch --ops {OPERATORS} --dtypes bfloat16,float16,float32,float64 --order 3"
    subprocess.run([sys.executable, "-m", "gradoracle", *sweep.split(), "--html", file])
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    page = browser.new_page(viewport={"width": 1280, "height": 830})
    page.goto(file.as_uri())
    page.get_by_label("power, float32, order 2: wrong").click()
    page.screenshot(path=Path(__file__).parents[1] / "report.png")
