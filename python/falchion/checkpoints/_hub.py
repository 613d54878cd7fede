"""One revision of a model on the Hugging Face hub, fetched a file at a time as transformers does, so each finds what
the other has cached."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any

OPTIONS = "revision", "token", "cache_dir", "local_files_only", "force_download"

_DOWNLOADS_AT_ONCE = 8


def is_hub_name(source: str) -> bool:
    return not source.endswith(".safetensors") and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source) is not None


@contextlib.contextmanager
def asking_hub(model: str) -> Iterator[None]:
    """The client raises errors of its own, of the system and of its HTTP library."""
    from huggingface_hub import constants, errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise ValueError(
            f"{model} is gated: ask for access on its page, then run `hf auth login` or set HF_TOKEN"
        ) from error
    except Exception as error:
        cause: BaseException = error
        if isinstance(error, errors.LocalEntryNotFoundError):
            cause = error.__cause__ or error
        line = str(cause).strip().partition("\n")[0]
        if isinstance(cause, errors.RepositoryNotFoundError):
            reason = "has no such model, or none that you may read"
        elif isinstance(cause, errors.RevisionNotFoundError):
            reason = "has no such revision of it"
        elif constants.HF_HUB_OFFLINE or isinstance(cause, errors.LocalEntryNotFoundError):
            reason = "is not asked in offline mode, while the cache lacks a file of it"
        else:
            reason = f"did not give it: {type(cause).__name__}: {line}"
        raise ValueError(f"{model} is no file or folder, and the hub {reason}") from error


class Hub:
    """`folder` is in the cache, and has the files that were fetched. The file `first` settles the revision."""

    def __init__(self, model: str, first: str, subfolder: str = "", **options: Any) -> None:
        self._model, self._subfolder, self._options = model, PurePosixPath(subfolder), options
        with asking_hub(model):
            self.folder = self._download(first).parent
        self._options["revision"] = (self.folder / first).parents[len(self._subfolder.parts)].name

    def fetch(self, name: str, *, optional: bool = False) -> bool:
        """Whether the model has the file. If the hub cannot be reached, an optional one counts as absent."""
        from huggingface_hub import errors

        if self._is_known_absent(name):
            return False
        with asking_hub(self._model):
            try:
                self._download(name)
            except errors.EntryNotFoundError as error:
                if isinstance(error, errors.LocalEntryNotFoundError) and not (optional or self._is_offline()):
                    raise
                return False
        return True

    def fetch_all(self, names: Iterable[str]) -> None:
        pool = ThreadPoolExecutor(_DOWNLOADS_AT_ONCE)
        try:
            list(pool.map(self.fetch, names))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def listing(self) -> list[str]:
        """The model's files. Offline there are only those in `folder`."""
        from huggingface_hub import model_info

        if self._is_offline():
            return []
        with asking_hub(self._model):
            files = model_info(self._model, **self._some("revision", "token")).siblings or []
        paths = (PurePosixPath(file.rfilename) for file in files)
        return [str(path.relative_to(self._subfolder)) for path in paths if path.is_relative_to(self._subfolder)]

    def header(self, name: str) -> dict[str, Any] | None:
        """The tensors of a safetensors file, which is not downloaded. None if there is no such file."""
        from huggingface_hub import errors, parse_safetensors_file_metadata

        if self._is_offline() or self._is_known_absent(name):
            return None
        with asking_hub(self._model), contextlib.suppress(errors.EntryNotFoundError):
            path = str(self._subfolder / name)
            return dict(parse_safetensors_file_metadata(self._model, path, **self._some("revision", "token")).tensors)
        return None

    def _download(self, name: str) -> Path:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(self._model, str(self._subfolder / name), **self._options))

    def _is_known_absent(self, name: str) -> bool:
        from huggingface_hub import try_to_load_from_cache

        found = try_to_load_from_cache(self._model, str(self._subfolder / name), **self._some("revision", "cache_dir"))
        return not (found is None or isinstance(found, str))

    def _is_offline(self) -> bool:
        from huggingface_hub import constants

        return bool(constants.HF_HUB_OFFLINE or self._options.get("local_files_only"))

    def _some(self, *keys: str) -> dict[str, Any]:
        return {key: self._options[key] for key in keys if key in self._options}
