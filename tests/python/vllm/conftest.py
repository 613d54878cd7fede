"""These tests need vLLM, which has its own PyTorch, so `make test-vllm` runs them in an environment of their own."""

import importlib.metadata
import sys

import pytest

try:
    importlib.metadata.version("vllm")
except importlib.metadata.PackageNotFoundError:
    collect_ignore_glob = ["*.py"]
    sys.modules["vllm"] = None  # or else this folder would pass for the package


def pytest_runtest_setup(item):
    from engines import HAS_GPU

    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a Hopper GPU")
