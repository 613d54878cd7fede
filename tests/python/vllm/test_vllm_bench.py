"""What `python -m falchion.vllm.bench` concludes from its engines' results."""

import pytest
from falchion.vllm.bench.__main__ import _print_ratios


def result(backend, speed, tokens, logprobs):
    trial = {"model": "llama-3-8b", "format": "nvfp4", "backend": backend}
    return trial | {"tokens_per_second": {"batch 1": speed}, "tokens": tokens, "logprobs": logprobs}


@pytest.mark.parametrize(
    ("tokens", "verdict"),
    [
        ([5, 6, 7], "The tokens agree."),
        ([9, 6, 7], "The tokens part after 0, at two whose logprobs are -1.00 and -1.25."),
        ([5, 8, 9], "The tokens part after 1, at two whose logprobs are -2.00 and -2.50."),
    ],
)
def test_the_report_says_where_the_tokens_part(tokens, verdict, capsys):
    default = result("default", 200, [5, 6, 7], [-1.25, -2.5, -3.0])
    _print_ratios([default, result("falchion", 300, tokens, [-1.0, -2.0, -3.0])])
    assert capsys.readouterr().out == f"llama-3-8b nvfp4, Falchion over the default: batch 1 1.500. {verdict}\n"
