#!/usr/bin/env bash
# Measures an accelerator with no network: the encoders have random weights of the published shapes.
#
#   pip install '.[test,torch]' 'jax[cuda12]'
#   benchmarks/accelerator.sh OUT          # The benchmarks.
#   benchmarks/accelerator.sh OUT tests    # The tests that compute on the device.
set -uo pipefail
output_directory=$(mkdir -p "${1:?needs an output directory for the results}" && cd "$1" && pwd)
cd "$(dirname "$0")/.."
export CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES:-0} XLA_PYTHON_CLIENT_PREALLOCATE=false
python -c 'import jax; assert jax.default_backend() != "cpu", "JAX sees no accelerator"' || exit 1

if [[ ${2:-} == tests ]]; then
  timeout 570 python -m pytest -q --numprocesses 8 -m 'not real_weights and not exhaustive' \
    tests/{models,encoders,data,inference,api} | tee "$output_directory/tests.txt"
  exit
fi

export HF_HUB_OFFLINE=1
weights=$(mktemp -d)
trap 'rm -rf "$weights"' EXIT
python -c 'import pathlib, sys; from benchmarks import random_weights
random_weights.write_encoders(pathlib.Path(sys.argv[1]))' "$weights" || exit 1
benchmarks=(batch_inference batch_labelling "dga_train --batch-size 512" "dign_train --batch-size 256")

# Compilation takes most of the time, and runs on the CPU. So all benchmarks first run at once, to
# fill JAX's and PyTorch's caches, and each is then timed alone.
for benchmark in "${benchmarks[@]}"; do
  timeout 270 python -m benchmarks $benchmark --random-weights "$weights" \
    > "$output_directory/${benchmark%% *}.compilation.log" 2>&1 &
done
wait
failed=0
for benchmark in "${benchmarks[@]}"; do
  timeout 120 python -m benchmarks $benchmark --random-weights "$weights" --json |
    tee "$output_directory/${benchmark%% *}.json" || failed=1
done
exit $failed
