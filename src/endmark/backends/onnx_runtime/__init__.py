"""Runs a BERT in ONNX Runtime, which on a CPU is faster than llama.cpp. The graph is built from the GGUF at startup."""

import os

# Its official builds upload usage data, unless this is set before the library is first imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
