"""The guards see what they are there to see, and the sanitizers' program still runs."""

import falchion as fc
import pytest
import torch
from guards import poisoned, run_guarded
from launch_every_family import FAMILIES, launch


def write_beside(tensor, offset):
    tensor.as_strided((), (), tensor.storage_offset() + offset).zero_()
    return tensor


FAULTS = {
    "before a result": (lambda x, out: write_beside(fc.rms_norm(x), -1), "outside a torch.float32"),
    "after the scales": (lambda x, out: write_beside(fc.quantize(x, "fp8_row").scale, 2), "outside a torch.float32"),
    "between rows": (lambda x, out: write_beside(out, 4), "outside a torch.float32"),
    "into an input": (lambda x, out: write_beside(x, 0), "an input was written"),
    "with no guards": (lambda x, out: x + 1, "a result has no guards"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_stray_write_is_seen(device, name):
    call, message = FAULTS[name]
    with pytest.raises(AssertionError, match=message):
        run_guarded(device, call, (torch.ones(2, 4),), {"out": poisoned((2, 4), torch.float32, strides=(5, 1))})


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_launches(device, family):
    assert launch(family, device) > 0
