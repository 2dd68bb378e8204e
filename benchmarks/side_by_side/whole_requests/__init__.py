"""Whole requests and single linear layers, through the Python package, against general runtimes."""

import os

# ONNX Runtime reports its use to Microsoft unless this is set before it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
