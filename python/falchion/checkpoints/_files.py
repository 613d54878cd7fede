"""A checkpoint's files, in a folder or on the Hugging Face hub: JSON, the index of shards, safetensors headers."""

import contextlib
import glob
import json
import os
import re
import reprlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from errno import ENAMETOOLONG, ENOENT
from pathlib import Path, PurePath
from typing import Any

import safetensors

from falchion.checkpoints._companions import COMPANIONS, companions

CONFIG = "config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
SMALL_FILES = ("*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt")
FLOATS = ("F32", "F16", "BF16")

_CONFIG_MIB = 16
_INDEX_MIB = 64
_NESTING = 32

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
        raise ValueError(f"{path} {_obstacle(path) or f'is not a whole safetensors file: {error}'}") from error


def _obstacle(path: Path) -> str | None:
    """Why a file does not open, in the system's words. safetensors says "No such file" whatever the cause."""
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    except OSError as error:
        return "is missing" if error.errno in (ENOENT, ENAMETOOLONG) else f"cannot be read: {error.strerror}"
    except ValueError:  # the name has a null character
        return "is missing"
    return None if path.is_file() else "is no regular file"


def entries_of(path: Path) -> list[Entry]:
    with reading(path), safetensors.safe_open(path, "np") as file:
        slices = {name: file.get_slice(name) for name in sorted(file.keys())}
        return [Entry(name, path, tuple(part.get_shape()), part.get_dtype()) for name, part in slices.items()]


def read_json(path: Path, most_mib: int = _CONFIG_MIB) -> dict[str, Any]:
    if not path.is_file():
        raise ValueError(f"{path.parent} has no {path.name}")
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


def read_index(path: Path) -> dict[str, str]:
    """The shard of each tensor. Only the names are held to the folder: the hub's cache is made of links out of it."""
    shards = read_json(path, _INDEX_MIB).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise ValueError(f"{path} has no weight_map")
    checked = set()
    for name, shard in shards.items():
        if isinstance(shard, str) and shard in checked:
            continue
        if not isinstance(shard, str) or PurePath(shard).anchor or ".." in PurePath(shard).parts:
            raise ValueError(f"{path} puts {name} in {brief(shard)}, which is no file inside the folder")
        checked.add(shard)
    return shards


def is_hub_name(source: str) -> bool:
    return not source.endswith(".safetensors") and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source) is not None


@contextlib.contextmanager
def asking_hub(model: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except (errors.EntryNotFoundError, OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(f"{model} is no file or folder, and the hub gave no safetensors for it: {reason}") from error


class Source:
    """A model's folder. Of one on the hub, the small files come first, so that its config can be refused cheaply."""

    def __init__(self, name_or_folder: str | Path) -> None:
        self.folder = Path(name_or_folder).expanduser()
        self._model: str | None = None
        if self.folder.is_dir():
            return
        if self.folder.exists():
            raise ValueError(f"{name_or_folder} is a file, but a checkpoint is a folder with a {CONFIG}")
        if not (isinstance(name_or_folder, str) and is_hub_name(name_or_folder)):
            raise ValueError(f"{name_or_folder} does not exist")
        self._model = name_or_folder
        self.folder = self._download(SMALL_FILES, ignore_patterns=["*/*"])

    def entries(self) -> dict[str, Entry]:
        """Every stored tensor."""
        single, shards = self.folder / WEIGHTS, self._shards()
        files = {shard: name for name, shard in shards.items()}
        if self._model:
            self._download(map(glob.escape, files or [WEIGHTS]), revision=self.folder.name)
        if not shards:
            if not single.is_file():
                raise ValueError(f"{self.folder} has neither {WEIGHTS} nor {INDEX}")
            return {entry.name: entry for entry in entries_of(single)}

        entries: dict[str, Entry] = {}
        for shard, name in files.items():
            if obstacle := _obstacle(self.folder / shard):
                raise ValueError(f"{self.folder / shard} {obstacle}: {INDEX} puts {name} there")
            for entry in entries_of(self.folder / shard):
                if shards.get(entry.name, shard) == shard and entries.setdefault(entry.name, entry) is not entry:
                    raise entry.error(f"is also in {entries[entry.name].file}, and {INDEX} names neither")
        for name, shard in shards.items():
            if name not in entries:
                raise ValueError(f"{self.folder / shard} has no {name}, though {INDEX} puts it there")
        return entries

    def companions(self) -> tuple[list[str], list[str]]:
        """The model's own files beside its config and weights, and what else is in the folder."""
        if self._model:
            self._download([*COMPANIONS, "*.py"], revision=self.folder.name)
        own, others = companions(self.folder)
        read = {CONFIG, WEIGHTS, INDEX, *self._shards().values()}
        return own, [name for name in others if name not in read]

    def _shards(self) -> dict[str, str]:
        """As in transformers, a single file wins over an index."""
        index = self.folder / INDEX
        return read_index(index) if index.is_file() and not (self.folder / WEIGHTS).is_file() else {}

    def _download(self, patterns: Iterable[str], **options: Any) -> Path:
        from huggingface_hub import snapshot_download

        model = str(self._model)
        with asking_hub(model):
            return Path(snapshot_download(model, allow_patterns=list(patterns), **options))
