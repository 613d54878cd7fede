"""The names and options that the manual of 0.1.0 shows. Run with that release, this printed surface.json."""

import contextlib
import inspect
import io
import json
import pkgutil
import re
from enum import EnumMeta

from falchion.cli import main

NAMES = {
    "falchion": """
        rms_norm add_rms_norm quantize Recipe QuantizedTensor dequantize pack unpack linear grouped_linear moe
        PackedWeight.shape PackedWeight.format QuantizedTensor.shape QuantizedTensor.nbytes Float64 Float32 Float16
        BFloat16 Float8E4M3FN Float8E5M2 Float8E8M0FNU Float4E2M1FN Int8 Uint8 Int32""",
    "falchion.torch": """
        RMSNorm RMSNorm.forward Linear Linear.forward Experts Experts.forward quantize_ from_pretrained ColwiseParallel
        RowwiseParallel ExpertParallel""",
    "falchion.operators": """
        GemmArguments GemmArguments.problem_size GroupedGemmArguments RmsNormArguments QuantizeArguments
        EpilogueArguments EpilogueArguments.tensors Load Store DenseTensor DenseTensor.tensor ScaledOperand
        ScaledOperand.numel_scale ScaleMode.Blockwise1x32 ScaleSwizzleMode.Swizzle32x4x4 get_operators explain Manifest
        Manifest.filter_operators Operator.run Operator.compile Operator.get_workspace_size OperatorMetadata
        CompiledArtifact Status.success Status.fail TargetSm GlobalOptions Provider.register FalchionProvider
        register_provider workspace.AllocationRequirement""",
    "falchion.operators.utils.tensor": "TensorWrapper",
    "falchion.testing": "assert_close_with_reference_conversion ClampMode.Clamp ClampMode.NoClamp",
    "falchion.bench.rmsnorm": "run",
}
COMMANDS = "info", "demo", "bench", "plot", "generate", "tune", "precompile", "quantize"


def parameters(name):
    """Those that go by position, in order, and those that go by keyword. Each is `name` or `name=default`."""
    value = pkgutil.resolve_name(name)
    if not callable(value) or isinstance(value, EnumMeta) or re.search(r":(B?Float|Int|Uint)\d", name):
        return [[], []]
    found = [each for each in inspect.signature(value).parameters.values() if "VAR" not in each.kind.name]
    spelled = [(each.kind, str(each.replace(annotation=each.empty))) for each in found]
    return [[text for kind, text in spelled if (kind.name == "KEYWORD_ONLY") == wanted] for wanted in (False, True)]


def options(command):
    """The flags in its help, and for bench the suites."""
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([command, "--help"])
    suites = re.search(r"\{(rms_norm.*?)\}", text.getvalue())
    return sorted(
        {*re.findall(r"(?<=[ \[])--?[a-z][\w-]*", text.getvalue()), *(suites[1].split(",") if suites else ())}
    )


if __name__ == "__main__":
    surface = {f"{module}:{name}": None for module, names in NAMES.items() for name in names.split()}
    surface = {name: parameters(name) for name in surface} | {command: options(command) for command in COMMANDS}
    print("{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(value)}" for name, value in surface.items()) + "\n}")
