"""`vllm serve MODEL --quantization falchion`, on loopback."""

import json
import os
import signal
import socket
import sys
import time
import urllib.request
from contextlib import suppress

import torch
from engines import HAS_GPU, ON_THE_CPU, PROMPT, VOCABULARY, forked, on_the_device
from layouts import TOLERANCE, Checkpoint


def serve(folder, port):
    from vllm.entrypoints.cli.main import main

    os.setsid()
    del os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"]
    options = f"""--quantization falchion --host 127.0.0.1 --port {port} --served-model-name tiny --enforce-eager
        --max-model-len 64 --max-num-seqs 4 --max-num-batched-tokens 64 --max-logprobs {VOCABULARY}
        --gpu-memory-utilization 0.05 --kv-cache-memory-bytes 4194304 --attention-backend FLASH_ATTN
        --return-tokens-as-token-ids --disable-fastapi-docs"""
    sys.argv = ["vllm", "serve", str(folder), *options.split()]
    if not HAS_GPU:
        sys.argv += ["--no-async-scheduling", "--compilation-config", json.dumps(ON_THE_CPU["compilation_config"])]
        sys.argv += ["--kernel-config", json.dumps(ON_THE_CPU["kernel_config"])]
    with on_the_device():
        main()


def write_tokenizer(folder):
    """The words are the tokens' numbers."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.WordLevel({str(token): token for token in range(VOCABULARY)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


@forked
def test_a_request_goes_through_the_openai_server(tmp_path):
    checkpoint = Checkpoint(tmp_path, "llama", "compressed nvfp4")
    write_tokenizer(checkpoint.folder)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    body = {"model": "tiny", "prompt": " ".join(map(str, PROMPT)), "max_tokens": 1, "logprobs": VOCABULARY}
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    if (server := os.fork()) == 0:
        try:
            serve(checkpoint.folder, port)
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(1)
    try:
        opener, answer = urllib.request.build_opener(urllib.request.ProxyHandler({})), None
        while answer is None:
            assert os.waitpid(server, os.WNOHANG)[0] == 0, "the server ended"
            try:
                answer = json.load(opener.open(request, timeout=600))
            except OSError as error:
                assert not isinstance(error, urllib.error.HTTPError), error.read()
                time.sleep(0.5)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server, signal.SIGKILL)
    [found] = answer["choices"][0]["logprobs"]["top_logprobs"]
    assert checkpoint.error(torch.tensor([[found[f"token_id:{token}"] for token in range(VOCABULARY)]])) < TOLERANCE
