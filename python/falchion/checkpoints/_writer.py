"""Writes a checkpoint's folder so that it is either whole or plainly not a checkpoint."""

import contextlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file

from falchion._ops.tensors import Tensor
from falchion.checkpoints._files import CONFIG, INDEX, WEIGHTS

SHARD_BYTES = 1 << 30

_STAGE = ".incomplete"


def require_empty(folder: Path) -> Path:
    """Gives its real path. `model/new/..` does not exist, but is `model` once `new` has been made."""
    folder = folder.resolve()
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file, but the output must be a new or empty folder")
    if (folder / _STAGE).exists():
        raise ValueError(f"{folder} is being written, or a run was killed there; if so, empty it")
    if folder.exists() and any(folder.iterdir()):
        raise ValueError(f"{folder} is not empty, and nothing is ever overwritten")
    return folder


def write_checkpoint(
    folder: Path,
    config: Callable[[], Mapping[str, Any]],
    layers: Iterable[Mapping[str, Tensor]],
    copies: Mapping[str, Path],
) -> None:
    """Holds one shard in memory. The tensors of one item of `layers` are never split between shards.

    `config` is called last, since it may describe what was written.
    """
    with _staged(folder) as stage:
        for name, file in copies.items():
            (stage / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, stage / name)
        _write_shards(stage, layers)
        _write_json(stage / CONFIG, config())


@contextlib.contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    """A hidden folder whose files move up at the end, the config last: no loader takes a folder without it.

    It is inside `folder`, which may be a mount point or the working directory. Making it also keeps a second run out.
    """
    folder = require_empty(folder)
    new_folders = [each for each in (folder, *folder.parents) if not each.exists()]
    stage = folder / _STAGE
    stage.mkdir(parents=True)
    entries: list[Path] = []
    try:
        yield stage
        entries = sorted(stage.iterdir(), key=lambda entry: entry.name == CONFIG)
        for entry in entries:
            for file in filter(Path.is_file, (entry, *entry.rglob("*"))):
                with file.open("rb") as written:
                    os.fsync(written.fileno())
            entry.rename(folder / entry.name)
        stage.rmdir()
    except BaseException:
        for moved in (folder / entry.name for entry in reversed(entries)):
            if moved.is_dir():
                shutil.rmtree(moved)
            else:
                moved.unlink(missing_ok=True)
        shutil.rmtree(stage, ignore_errors=True)
        with contextlib.suppress(OSError):
            for each in new_folders:
                each.rmdir()
        raise


def _write_shards(stage: Path, layers: Iterable[Mapping[str, Tensor]]) -> None:
    shards: list[list[str]] = []
    held: dict[str, Tensor] = {}
    held_bytes = total_bytes = 0

    def flush() -> None:
        path = stage / str(len(shards))
        path.touch()
        mode = path.stat().st_mode
        try:
            save_file(held, path, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"cannot write a shard in {stage.parent}: {error}") from error
        path.chmod(mode)  # safetensors renames a temporary file, which only its owner may read
        shards.append(list(held))
        held.clear()

    for layer in layers:
        size = sum(tensor.nbytes for tensor in layer.values())
        if held and held_bytes + size > SHARD_BYTES:
            flush()
            held_bytes = 0
        held.update(layer)
        held_bytes += size
        total_bytes += size
    flush()

    if len(shards) == 1:
        (stage / "0").rename(stage / WEIGHTS)
        return
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards):
        shard = f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        (stage / str(number)).rename(stage / shard)
        weight_map.update(dict.fromkeys(names, shard))
    _write_json(stage / INDEX, {"metadata": {"total_size": total_bytes}, "weight_map": weight_map})


def _write_json(path: Path, value: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", "utf-8")
