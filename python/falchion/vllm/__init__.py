"""The plug-in behind `vllm serve MODEL --quantization falchion`. See docs/vllm.md."""


def register() -> None:
    """vLLM calls this in each of its processes. It adds the name, and the rest loads when a model asks for it."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    from falchion.vllm._config import NAME, FalchionConfig

    register_quantization_config(NAME)(FalchionConfig)
