"""Real vLLM engines, each in a fork of this process, so that vLLM is imported only once. All stay on loopback."""

import atexit
import gc
import importlib
import logging
import os
import pickle
import shutil
import signal
import tempfile
import traceback
from contextlib import nullcontext
from functools import wraps

SCRATCH = tempfile.mkdtemp(prefix="falchion-vllm-")
atexit.register(shutil.rmtree, SCRATCH, ignore_errors=True)
os.environ.update(
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    NCCL_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    VLLM_CONFIGURE_LOGGING="0",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    HF_HUB_OFFLINE="1",
    VLLM_CACHE_ROOT=SCRATCH,
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_USE_FLASHINFER_SAMPLER="0",
    VLLM_USE_DEEP_GEMM="0",
    VLLM_WORKER_MULTIPROC_METHOD="fork",
    OMP_NUM_THREADS="1",  # OpenMP's threads do not survive a fork
    TORCHINDUCTOR_COMPILE_THREADS="1",
    PYTORCH_NVML_BASED_CUDA_CHECK="1",  # nor does CUDA
)

import torch  # noqa: E402

torch.set_num_threads(1)
HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    import pretend_gpu

    pretend_gpu.install()

from vllm import LLM, SamplingParams  # noqa: E402
from vllm.model_executor.layers.quantization import get_quantization_config  # noqa: E402
from vllm.model_executor.models import (  # noqa: E402
    ModelRegistry,
    deepseek_mtp,
    deepseek_v2,
    gemma2,
    glm4_moe,
    gpt_oss,
    llama,
    llama4,
    llama_eagle,
    qwen3_moe,
)

# Of a class that is not registered, vLLM learns by importing itself in a new process.
for _model in (
    llama.LlamaForCausalLM,
    llama4.Llama4ForCausalLM,
    llama_eagle.EagleLlamaForCausalLM,
    deepseek_v2.DeepseekV3ForCausalLM,
    gemma2.Gemma2ForCausalLM,
    glm4_moe.Glm4MoeForCausalLM,
    qwen3_moe.Qwen3MoeForCausalLM,
    gpt_oss.GptOssForCausalLM,
):
    ModelRegistry.register_model(_model.__name__, _model)
ModelRegistry.register_model("DeepSeekMTPModel", deepseek_mtp.DeepSeekMTP)
get_quantization_config("fp8")  # which imports them all
for _module in (
    "vllm.entrypoints.common.cli_args",
    "vllm.v1.engine.core",
    "falchion.vllm._choice",
    "vllm.v1.executor.multiproc_executor",
):
    importlib.import_module(_module)

logging.getLogger("vllm").addHandler(logging.StreamHandler())  # workers report their errors only there

PROMPT = list(range(3, 91, 8))
VOCABULARY = 128
_MOST_SECONDS = 600  # ranks that wait for each other would never end
ON_THE_CPU = {
    "kernel_config": {
        "enable_jit_warmup": False,
        "ir_op_priority": {name: ["native"] for name in ("rms_norm", "fused_add_rms_norm", "rotary_embedding")},
    },
    "compilation_config": {"custom_ops": ["none"]},
    "disable_custom_all_reduce": True,
    "async_scheduling": False,  # whose thread would ask for a GPU
}


def on_the_device():
    return nullcontext() if HAS_GPU else pretend_gpu.OnTheCpu()


def start_fork(function, *args, **kwargs):
    """Returns a function that waits for the result, or raises what the fork raised."""
    result = tempfile.TemporaryFile()  # noqa: SIM115
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_MOST_SECONDS)
        try:
            try:
                if not HAS_GPU:
                    gc.disable()
                    gc.collect = lambda *_: 0  # an engine calls it a dozen times
                with on_the_device():
                    outcome = function(*args, **kwargs), None
            except BaseException as error:
                kind = type(error) if type(error).__module__ == "builtins" else RuntimeError
                outcome = None, kind(traceback.format_exc())
            pickle.dump(outcome, result)
            result.flush()
        finally:
            os._exit(0)

    def wait():
        status = os.waitpid(child, 0)[1]
        assert status == 0, f"the engine's process ended with status {status}"
        with result:
            result.seek(0)
            value, error = pickle.load(result)
        if error:
            raise error
        return value

    return wait


def forked(test):
    """Runs a test in a process of its own."""
    return wraps(test)(lambda *args, **kwargs: start_fork(test, *args, **kwargs)())


class Engine:
    """`settings` are Falchion's, and the other arguments vLLM's."""

    def __init__(self, folder, settings=None, **arguments):
        self.log = []
        logging.getLogger("vllm.falchion").setLevel(logging.INFO)
        logging.getLogger("vllm.falchion").addFilter(lambda record: self.log.append(record.getMessage()) or True)
        usual = {
            "quantization": "falchion",
            "additional_config": {} if settings is None else {"falchion": settings},
            "dtype": "bfloat16",
            "skip_tokenizer_init": True,
            "use_tqdm_on_load": False,
            "enforce_eager": True,
            "enable_prefix_caching": False,
            "max_model_len": 64,
            "max_num_seqs": 4,
            "max_num_batched_tokens": 64,
            "max_logprobs": VOCABULARY,
            "kv_cache_memory_bytes": 4 << 20,
            "gpu_memory_utilization": 0.05,
            "attention_backend": "FLASH_ATTN",
        }
        if not HAS_GPU:
            usual |= ON_THE_CPU
            arguments["compilation_config"] = usual["compilation_config"] | arguments.get("compilation_config", {})
        if (usual | arguments)["enforce_eager"]:
            torch._dynamo.config.disable = True  # vLLM would still compile some of its routers
        self.llm = LLM(str(folder), **usual | arguments)

    def logprobs(self, prompts=(PROMPT,), **options):
        """Of every token after each prompt."""
        sampling = SamplingParams(temperature=0, max_tokens=1, logprobs=VOCABULARY, detokenize=False)
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        outputs = self.llm.generate(requests, sampling, use_tqdm=False, **options)
        found = [output.outputs[0].logprobs[0] for output in outputs]
        return torch.tensor([[each[token].logprob for token in range(VOCABULARY)] for each in found])

    def modules(self):
        return self.llm.apply_model(lambda model: dict(model.named_modules()))[0]

    def taken(self):
        """The names of the layers that Falchion runs, on any rank."""
        return sorted(set().union(*self.llm.apply_model(_taken)))


def _taken(model):
    methods = {name: getattr(module, "quant_method", None) for name, module in model.named_modules()}
    return {name for name, method in methods.items() if type(method).__name__.startswith("Falchion")}
