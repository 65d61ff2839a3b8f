#!/bin/sh
# Two CI jobs of a project that keeps its fixtures in golden/. Run: sh examples/fixtures_in_ci/ci.sh
set -e
cd "$(dirname "$0")"

# The job that has JAX, such as a nightly one: do the files still agree with the oracle?
# A real project writes them once and commits them. This example writes them on its first run.
selection="--ops softmax,tanh --dtypes float32,float64"
[ -d golden ] || gradoracle fixtures write golden $selection
gradoracle fixtures write golden $selection --check

# The job for every commit. It imports no JAX.
pytest -q check_kernels.py
