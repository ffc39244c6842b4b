"""Fetches a model in safetensors into the Hugging Face cache.

huggingface_hub downloads, retries and locks. It checks only the length of an HTTP download, and its
`verify_repo_checksums` needs the hub's tree API, so the SHA-256 is checked here, offline too.
"""

import hashlib
import re
from contextlib import AbstractContextManager
from http import HTTPStatus
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors

from ntbench.common.errors import InputError, NtbenchError
from ntbench.common.progress import Progress
from ntbench.engine.convert.config import CONFIG_FILE, read_config
from ntbench.engine.convert.documents import read_document
from ntbench.engine.convert.safetensors import INDEX_FILE, SINGLE_FILE, weight_files
from ntbench.engine.convert.vocabulary import TOKENIZER_FILES
from ntbench.engine.gguf.header import reading
from ntbench.engine.hub.bars import bar_reporting_to
from ntbench.engine.hub.failures import PROBE_TIMEOUT_S, damaged_download, explained, status_of

_SHA256 = re.compile(r"[0-9a-f]{64}")


def fetch(hub_id: str, progress: Progress) -> Path:
    """Return the model's folder in the cache. An unsupported one is refused before its weights download."""
    repository = _Repository(hub_id, progress)
    folder = repository.required(CONFIG_FILE).parent
    read_config(read_document(folder / CONFIG_FILE))
    description, *companions = TOKENIZER_FILES
    repository.required(description)
    for name in companions:
        repository.optional(name)
    if not repository.optional(SINGLE_FILE):
        repository.optional(INDEX_FILE)
        for name in weight_files(folder):
            repository.required(name)
    return folder


class _Repository:
    def __init__(self, hub_id: str, progress: Progress) -> None:
        self._id = hub_id
        self._progress = progress
        self._offline: NtbenchError | None = None
        # `hf_hub_download` retries an unreachable hub for a long time. Ask once, then use only the cache.
        try:
            with self._explained():
                hub.get_hf_file_metadata(hub.hf_hub_url(hub_id, CONFIG_FILE), timeout=PROBE_TIMEOUT_S)
        except NtbenchError as error:
            self._offline = error

    def required(self, name: str) -> Path:
        if path := self.optional(name):
            return path
        raise self._offline or InputError(
            f"{self._id} on the Hugging Face hub has no {name}.",
            "Only a model in safetensors, with a tokenizer.json, can be imported.",
        )

    def optional(self, name: str) -> Path | None:
        for again in (False, True):
            with self._explained():
                try:
                    path = hub.hf_hub_download(
                        self._id,
                        name,
                        local_files_only=self._offline is not None,
                        force_download=again and self._offline is None,
                        tqdm_class=bar_reporting_to(self._progress, f"Downloading {name}"),
                    )
                except errors.EntryNotFoundError as error:
                    if self._offline or status_of(error) == HTTPStatus.NOT_FOUND:
                        return None
                    raise
            if _is_intact(Path(path)):
                return Path(path)
        raise damaged_download(self._id, name)

    def _explained(self) -> AbstractContextManager[None]:
        return explained(
            self._id,
            f"{self._id} is neither a folder nor a Hugging Face model with a {CONFIG_FILE}.",
            "Check the name, your connection and your free space, or import a local folder.",
        )


def _is_intact(path: Path) -> bool:
    """In the cache, a large file is a link to a blob that is named by its expected SHA-256."""
    blob = path.readlink().name if path.is_symlink() else ""
    if not _SHA256.fullmatch(blob):
        return True
    with reading(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == blob
