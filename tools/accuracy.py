"""The figures of docs/calibration.md that `falchion quantize` does not print. All are in FP32, on the CPU.

accuracy.py text FILE                         writes the text
accuracy.py precision FILE CHECKPOINT ...     scores NVFP4 checkpoints exactly, and with rounded tokens
accuracy.py rival FILE FORMAT [OBSERVER]      runs llm-compressor's GPTQ on the same samples, and scores it
"""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import falchion as fc
import torch
import transformers
from falchion.checkpoints._reader import Checkpoint
from falchion.torch._calibration.text import Text

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLES, SAMPLE_TOKENS = 32, 512
BENCHED = "objects", "naming", "exceptions", "types"
SCHEMES = {"nvfp4": "NVFP4A16", "mxfp4": "MXFP4A16", "int4_1x64": "W4A16"}


def write_text(path: Path) -> None:
    """Python's reference, with no line twice, and none that `falchion bench perplexity` scores."""
    benched = {line for name in BENCHED for line in topics[name].splitlines()}
    lines = dict.fromkeys(line for text in topics.values() for line in text.splitlines() if line not in benched)
    path.write_text("\n".join(lines), "utf-8")


class Judge:
    def __init__(self, text: Path) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        self.calibration, self._held_out = Text(text).samples(self.tokenizer, SAMPLES, SAMPLE_TOKENS)
        self._expected = self._logs(dense_model())

    def score(self, label: str, model: Any) -> None:
        logs = self._logs(model)
        divergence = (self._expected.exp() * (self._expected - logs)).sum(2).mean()
        loss = -logs[:, :-1].gather(2, self._held_out[:, 1:, None]).mean()
        print(f"{label}: divergence {divergence:.3g}, perplexity {math.exp(loss):.2f}", flush=True)

    def _logs(self, model: Any) -> torch.Tensor:
        return torch.cat([model(each, use_cache=False).logits.log_softmax(2) for each in self._held_out.split(1)])


def dense_model() -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def in_fp8(q: fc.QuantizedTensor) -> torch.Tensor:
    """Each code times its block's scale, rounded once to E4M3 under a power of two for the row."""
    row = (6 * q.scale.float().amax(1, keepdim=True) / 448).log2().ceil().exp2()
    values = fc.dequantize(fc.QuantizedTensor(q.data, q.scale, q.format))
    return (values / row).to(torch.float8_e4m3fn).float() * row * q.global_scale


def precision(judge: Judge, folder: str) -> None:
    def rounding(format: str) -> Callable[[Any, Any], torch.Tensor]:
        return lambda _, inputs: fc.dequantize(fc.quantize(inputs[0], format))

    checkpoint = Checkpoint(folder)
    for label, weights, tokens in (
        ("exact", fc.dequantize, ""),
        ("fp8", in_fp8, "fp8_row"),
        ("W4A4", fc.dequantize, "nvfp4"),
    ):
        model = dense_model()
        for name in filter(checkpoint.format_of, checkpoint.names()):
            layer = model.get_submodule(name.removesuffix(".weight"))
            layer.weight.copy_(weights(checkpoint.load(name)))
            if tokens:
                layer.register_forward_pre_hook(rounding(tokens))
        judge.score(f"{folder}, {label}", model)


def rival(judge: Judge, format: str, observer: str | None = None) -> None:
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier

    scheme, model = preset_name_to_scheme(SCHEMES[format], ["Linear"]), dense_model()
    scheme.weights.group_size = 64 if format == "int4_1x64" else scheme.weights.group_size
    scheme.weights.observer = observer or scheme.weights.observer
    oneshot(
        model=model,
        processor=judge.tokenizer,
        dataset=torch.utils.data.DataLoader([{"input_ids": each} for each in judge.calibration], batch_size=2),
        recipe=GPTQModifier(config_groups={"group_0": scheme}, ignore=["lm_head"]),
    )
    judge.score(f"llm-compressor, {format}, {scheme.weights.observer}", model)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["text", "precision", "rival"])
    parser.add_argument("file", type=Path)
    parser.add_argument("rest", nargs="*")
    arguments = parser.parse_args()
    if arguments.command == "text":
        write_text(arguments.file)
    elif arguments.command == "rival":
        rival(Judge(arguments.file), *arguments.rest)
    else:
        judge = Judge(arguments.file)
        for folder in arguments.rest:
            precision(judge, folder)


if __name__ == "__main__":
    main()
