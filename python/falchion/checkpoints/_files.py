"""A checkpoint's files: JSON, the index of shards, safetensors headers."""

import contextlib
import json
import os
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from errno import ENAMETOOLONG, ENOENT
from pathlib import Path, PurePath
from typing import Any

import safetensors

CONFIG = "config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
FLOATS = ("F32", "F16", "BF16")

_CONFIG_MIB = 16
_INDEX_MIB = 64
_NESTING = 32
_LFS_POINTER = b"version https://git-lfs."

_brief = reprlib.Repr()
_brief.maxstring, _brief.maxlevel = 120, 2
brief = _brief.repr


@dataclass(frozen=True)
class Entry:
    """What a safetensors header says of one tensor."""

    name: str
    file: Path
    shape: tuple[int, ...]
    dtype: str

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS

    def error(self, cause: str) -> ValueError:
        return ValueError(f"{self.name} in {self.file} {cause}")


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (safetensors.SafetensorError, OSError) as error:
        raise ValueError(f"{path} {obstacle_to(path) or f'is not a whole safetensors file: {error}'}") from error


def obstacle_to(path: Path) -> str | None:
    """Why a file does not open, in the system's words. safetensors says "No such file" whatever the cause."""
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    except OSError as error:
        if error.errno == ENOENT and path.is_symlink():
            return f"is a link to {path.readlink()}, which is missing"
        return "is missing" if error.errno in (ENOENT, ENAMETOOLONG) else f"cannot be read: {error.strerror}"
    except ValueError:  # the name has a null character
        return "is missing"
    if not path.is_file():
        return "is no regular file"
    with path.open("rb") as file:
        is_pointer = file.read(len(_LFS_POINTER)) == _LFS_POINTER
    return "is only a Git LFS pointer (`git lfs pull` fetches the file)" if is_pointer else None


def entries_of(file: str | Path) -> list[Entry]:
    path = Path(file)
    with reading(path), safetensors.safe_open(path, "np") as opened:
        slices = {name: opened.get_slice(name) for name in sorted(opened.keys())}
        return [Entry(name, path, tuple(part.get_shape()), part.get_dtype()) for name, part in slices.items()]


def read_json(path: Path, most_mib: int = _CONFIG_MIB) -> dict[str, Any]:
    if obstacle := obstacle_to(path):
        raise ValueError(f"{path.parent} has no {path.name}" if obstacle == "is missing" else f"{path} {obstacle}")
    if (size := path.stat().st_size) > most_mib << 20:
        raise ValueError(f"{path} may have at most {most_mib} MiB, but has {size} bytes")
    too_deep = f"{path} is nested more than {_NESTING} deep"
    try:
        value = json.loads(path.read_bytes())
    except RecursionError:
        raise ValueError(too_deep) from None
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from error
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold an object, but holds {brief(value)}")
    level: list[Any] = [value]
    for _ in range(_NESTING):
        children = (child for each in level for child in (each.values() if isinstance(each, dict) else each))
        level = [child for child in children if isinstance(child, (dict, list))]
    if level:
        raise ValueError(too_deep)
    return value


def is_inside(name: object) -> bool:
    return isinstance(name, str) and not PurePath(name).anchor and ".." not in PurePath(name).parts


def read_index(path: Path) -> dict[str, str]:
    """The shard of each tensor. Only the names are held to the folder: the hub's cache is made of links out of it."""
    shards = read_json(path, _INDEX_MIB).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise ValueError(f"{path} has no weight_map")
    checked = set()
    for name, shard in shards.items():
        if isinstance(shard, str) and shard in checked:
            continue
        if not is_inside(shard):
            raise ValueError(f"{path} puts {name} in {brief(shard)}, which is no file inside the folder")
        checked.add(shard)
    return shards
