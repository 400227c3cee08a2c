#!/usr/bin/env bash
# The tests against vLLM, mlx-lm, llama-cpp-python, Chromium and coding agents, which take too long to install for CI.
# Run it in an environment that has endmark's [real-tests] extra, with chromium and npm on PATH. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/../.."
cache=${ENDMARK_TEST_CACHE:-$HOME/.cache/endmark-tests}

[ -x "$cache/vllm/bin/vllm" ] || tests/optional/install_vllm.sh "$cache/vllm"
"$cache/vllm/bin/python" -m pip install -q -e .
[ -d "$cache/llama-cpp-python" ] || python3 -m venv "$cache/llama-cpp-python"
"$cache/llama-cpp-python/bin/python" -m pip install -q llama-cpp-python==0.3.38
[ -d "$cache/mlx" ] || python3 -m venv "$cache/mlx"
"$cache/mlx/bin/python" -m pip install -q "mlx[cpu]" mlx-lm

python -m pip install -q playwright
python -m pytest tests/optional "$@"
