"""A model's folder, here or on the Hugging Face hub, and which of its files hold the weights."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from falchion.checkpoints._companions import COMPANIONS, companions
from falchion.checkpoints._files import (
    CONFIG,
    INDEX,
    WEIGHTS,
    Entry,
    brief,
    entries_of,
    is_inside,
    obstacle_to,
    read_index,
    read_json,
)
from falchion.checkpoints._hub import Hub, is_hub_name

ADAPTER = "adapter_config.json"


class Source:
    """Of a model on the hub only the config is fetched at first, so that it can be refused cheaply.

    The options are those of transformers' `from_pretrained`.
    """

    def __init__(
        self, name_or_folder: str | Path, *, subfolder: str = "", variant: str | None = None, **hub_options: Any
    ) -> None:
        self.name, self._variant = str(name_or_folder), variant
        self._hub: Hub | None = None
        path = Path(name_or_folder).expanduser()
        if path.is_dir():
            self.folder = path / subfolder
        elif path.exists():
            raise ValueError(f"{name_or_folder} is a file, but a checkpoint is a folder with a {CONFIG}")
        elif isinstance(name_or_folder, str) and is_hub_name(name_or_folder):
            self._hub = Hub(name_or_folder, CONFIG, subfolder, **hub_options)
            self.folder = self._hub.folder
        else:
            raise ValueError(f"{name_or_folder} does not exist")
        self.config = read_json(self.folder / CONFIG)

    @property
    def is_on_hub(self) -> bool:
        return self._hub is not None

    def file(self, name: str) -> Path | None:
        """A small file that the model may have. A link to nothing counts, and is an error when it is read."""
        if self._hub:
            self._hub.fetch(name, optional=True)
        path = self.folder / name
        return path if path.exists() or path.is_symlink() else None

    def entries(self, *, download: bool = True) -> dict[str, Entry]:
        """Every stored tensor."""
        read = self._fetched if download else self._peeked
        single, index = self._weight_names()
        if single and (found := read(single)) is not None:
            return {entry.name: entry for entry in found}
        if not (index and (self._hub.fetch(index) if self._hub else self.file(index))):
            if (own := self._autogptq_name()) and (found := read(own)) is not None:
                return {entry.name: entry for entry in found}
            raise ValueError(
                f"{self.name} has " + (f"neither {single} nor {index}" if single and index else f"no {single or index}")
            )

        shards = read_index(self.folder / index)
        files = {shard: name for name, shard in shards.items()}
        if self._hub and download:
            self._hub.fetch_all(files)
        entries: dict[str, Entry] = {}
        for shard, name in files.items():
            obstacle = obstacle_to(self.folder / shard)
            if (found := None if obstacle and (download or not self._hub) else self._peeked(shard)) is None:
                raise ValueError(f"{self.folder / shard} {obstacle}: {index} puts {name} there")
            for entry in found:
                if shards.get(entry.name, shard) == shard and entries.setdefault(entry.name, entry) is not entry:
                    raise entry.error(f"is also in {entries[entry.name].file}, and {index} names neither")
        for name, shard in shards.items():
            if name not in entries:
                raise ValueError(f"{self.folder / shard} has no {name}, though {index} puts it there")
        return entries

    def some_weights(self, wanted: Callable[[str], bool]) -> list[Path]:
        """The files of the weights. From the hub, only the first that has a wanted tensor."""
        single, index = self._weight_names()
        if single and self._fetched(single) is not None:
            return [self.folder / single]
        if not (index and self.file(index)):
            return []
        shards = read_index(self.folder / index)
        if not self._hub:
            return [self.folder / shard for shard in sorted(set(shards.values()))]
        self._hub.fetch(shard := next((shards[name] for name in shards if wanted(name)), min(shards.values())))
        return [self.folder / shard]

    def companions(self) -> tuple[list[str], list[str]]:
        """The model's own files beside its config and weights, and what else is in the folder."""
        if self._hub:
            patterns = *COMPANIONS, "*.py"
            self._hub.fetch_all(
                name for name in self._hub.listing() if any(fnmatchcase(name, each) for each in patterns)
            )
        own, others = companions(self.folder)
        for name in own:
            if obstacle := obstacle_to(self.folder / name):
                raise ValueError(f"{self.folder / name} {obstacle}")
        return own, [name for name in others if name not in (CONFIG, *self._weight_names())]

    def _weight_names(self) -> tuple[str | None, str | None]:
        """The single file and the index. As in transformers the first wins, unless the config names one."""
        named = self.config.get("transformers_weights")
        if named is None:
            single, index = (name.rpartition(".") for name in (WEIGHTS, INDEX))
            dot = f".{self._variant}." if self._variant else "."
            return single[0] + dot + single[2], index[0] + dot + index[2]
        if not (is_inside(named) and named.endswith((".safetensors", ".safetensors.index.json"))):
            raise ValueError(
                f"{self.folder / CONFIG}: transformers_weights is {brief(named)}, "
                "which is no safetensors file or index inside the folder"
            )
        return (None, named) if named.endswith(".json") else (named, None)

    def _autogptq_name(self) -> str | None:
        settings = self.config.get("quantization_config")
        if not isinstance(settings, dict) or settings.get("quant_method") != "gptq":
            return None
        usual = f"gptq_model-{settings.get('bits')}bit-{settings.get('group_size')}g"
        name = f"{settings.get('model_file_base_name') or usual}.safetensors"
        return name if is_inside(name) else None

    def _fetched(self, name: str) -> list[Entry] | None:
        if self._hub:
            self._hub.fetch(name)
        path = self.folder / name
        return entries_of(path) if obstacle_to(path) != "is missing" else None

    def _peeked(self, name: str) -> list[Entry] | None:
        path = self.folder / name
        if obstacle_to(path) != "is missing":
            return entries_of(path)
        header = self._hub.header(name) if self._hub else None
        return None if header is None else [Entry(key, path, tuple(t.shape), t.dtype) for key, t in header.items()]
