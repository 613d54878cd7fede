"""The manual's Python examples, each page as one program."""

import re
import runpy

import falchion.operators as ops
import pytest
import torch


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/pytorch.md", "docs/operators.md"])
def test_examples(page, device, request, tmp_path, monkeypatch):
    blocks = re.findall(r"^```python\n(.*?)^```", (request.config.rootpath / page).read_text("utf-8"), re.M | re.S)
    program = tmp_path / "examples.py"
    program.write_text("\n".join(blocks), "utf-8")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    monkeypatch.setitem(ops.available_providers, "mine", ops.FalchionProvider)  # so that it is removed afterwards
    assert runpy.run_path(str(program))["device"] == device
