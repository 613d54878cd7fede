"""Times vLLM with its default kernels and with Falchion's, on random weights that are the same for both."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from falchion.vllm.bench._models import BACKENDS, FORMATS, MODELS, Trial


def main() -> int:
    arguments = _parser().parse_args()
    trials = [
        Trial(model, format, backend, arguments.layers)
        for model, format, backends in arguments.cases
        for backend in backends
    ]
    if arguments.child is not None:
        _run_child(trials[arguments.child], arguments)
    with tempfile.TemporaryDirectory(prefix="falchion-bench-") as scratch:
        cache = Path(arguments.cache or scratch).absolute()
        indices = list(range(len(trials)))
        groups = [indices] if arguments.together else [[index] for index in indices]
        results = [result for group in groups for result in _run({i: trials[i] for i in group}, cache)]
    _print_ratios([result for result in results if result])
    return 0 if all(results) else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m falchion.vllm.bench", description=__doc__)
    choices = f"MODEL is {' or '.join(MODELS)}; FORMAT is {', '.join(FORMATS)}; BACKEND is {' or '.join(BACKENDS)}"
    add = parser.add_argument
    add("cases", nargs="+", type=_case, metavar="MODEL:FORMAT[:BACKEND]", help=f"{choices}, and otherwise both")
    add("--layers", type=int, help="in place of the model's own number")
    add("--together", action="store_true", help="start all engines at once; each is timed while the others are stopped")
    add("--cache", metavar="DIR", help="keep what is compiled here, so that the next start is warm")
    add("--settings", type=json.loads, default={}, metavar="JSON", help="Falchion's, as in --additional-config")
    add("--engine", type=json.loads, default={}, metavar="JSON", help="more arguments for vllm.LLM")
    add("--profile", action="store_true", help="also list the kernels that take longest")
    add("--child", type=int, help=argparse.SUPPRESS)
    return parser


def _case(text: str) -> tuple[str, str, list[str]]:
    model, format, *backends = text.split(":") if ":" in text else (text, "")
    for name, known in ((model, [*MODELS]), (format, [*FORMATS]), *((backend, [*BACKENDS]) for backend in backends)):
        if name not in known:
            raise argparse.ArgumentTypeError(f"{text} has {name!r} where it needs one of {', '.join(known)}")
    return model, format, backends or list(BACKENDS)


def _run(trials: dict[int, Trial], cache: Path) -> list[dict[str, Any] | None]:
    """An engine stops itself once it is ready, and goes on when it is its turn."""
    children = {}
    try:
        for index, trial in trials.items():
            folder = cache / str(trial)
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "result.json").unlink(missing_ok=True)
            with open(folder / "log", "w") as log:
                command = [sys.executable, *sys.orig_argv[1:], f"--child={index}", f"--cache={cache}"]
                children[folder] = subprocess.Popen(command, stdout=log, stderr=log)
        for child in children.values():
            os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        return [_result_of(child, folder) for folder, child in children.items()]
    finally:
        for child in children.values():
            child.kill()


def _result_of(child: "subprocess.Popen[bytes]", folder: Path) -> dict[str, Any] | None:
    child.send_signal(signal.SIGCONT)
    if child.wait() != 0:
        end = "\n".join((folder / "log").read_text(errors="replace").splitlines()[-40:])
        print(f"{folder.name} failed with status {child.returncode}:\n{end}", file=sys.stderr, flush=True)
        return None
    text = (folder / "result.json").read_text()
    print(text, flush=True)
    result: dict[str, Any] = json.loads(text)
    return result


def _run_child(trial: Trial, arguments: argparse.Namespace) -> None:
    folder = Path(arguments.cache, str(trial))
    os.environ.setdefault("FALCHION_CACHE_DIR", str(folder / "kernels"))
    os.environ.update(VLLM_CACHE_ROOT=str(folder / "vllm"), VLLM_ENABLE_V1_MULTIPROCESSING="0")
    # Nothing leaves this machine.
    os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    os.environ.update(VLLM_NO_USAGE_STATS="1", HF_HUB_OFFLINE="1")
    from falchion.vllm.bench._engine import Engine

    engine = Engine(trial, folder / "model", arguments.settings, arguments.engine)
    os.kill(os.getpid(), signal.SIGSTOP)
    (folder / "result.json").write_text(json.dumps(engine.measure(arguments.profile)))
    sys.stdout.flush()
    os._exit(0)  # tearing NCCL down only takes time


def _print_ratios(results: list[dict[str, Any]]) -> None:
    by_trial = {(result["model"], result["format"], result["backend"]): result for result in results}
    for (model, format, backend), ours in by_trial.items():
        if backend == "falchion" and (theirs := by_trial.get((model, format, "default"))):
            speeds = theirs["tokens_per_second"]
            ratios = ", ".join(f"{case} {ours['tokens_per_second'][case] / speeds[case]:.3f}" for case in speeds)
            print(f"{model} {format}, Falchion over the default: {ratios}. {_agreement(ours, theirs)}")


def _agreement(ours: dict[str, Any], theirs: dict[str, Any]) -> str:
    """A random model's best tokens are often tied, and then the last bits choose. Nothing after that compares."""
    for step, (our, their) in enumerate(zip(ours["tokens"], theirs["tokens"], strict=True)):
        if our != their:
            logprobs = f"{ours['logprobs'][step]:.2f} and {theirs['logprobs'][step]:.2f}"
            return f"The tokens part after {step}, at two whose logprobs are {logprobs}."
    return "The tokens agree."


if __name__ == "__main__":
    sys.exit(main())
