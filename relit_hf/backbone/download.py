"""Hub downloads that distinguish a missing file from a network error.

Transformers treats an optional file that it cannot download as missing, and continues with another file or with
defaults. Downloading such files here first raises the error instead. Transformers then finds each result, including
"does not exist", in the cache, so no request is repeated.
"""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from typing import Any

from httpx2 import HTTPError
from huggingface_hub import (
    _CACHED_NO_EXIST,
    hf_hub_download,
    is_offline_mode,
    model_info,
    resolve_revision,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    HfHubHTTPError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RevisionResolutionError,
)
from transformers import AutoTokenizer

logger = logging.getLogger(__name__)

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "token")
OPTIONAL_TOKENIZER_FILES = ("chat_template.jinja", "special_tokens_map.json", "added_tokens.json")
VOCABULARY_FILES = ("vocab.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "vocab.txt")
LISTING_TIMEOUT = 10  # seconds


def _get_client_options(options: Mapping[str, Any]) -> dict[str, Any]:
    is_offline = bool(options.get("local_files_only") or is_offline_mode())
    return {"cache_dir": options.get("cache_dir"), "token": options.get("token"), "local_files_only": is_offline}


def resolve_commit(repo_id: str, revision: str | None, options: Mapping[str, Any]) -> str:
    """Return the commit hash of `revision`, from the cache if the Hub is unavailable. A hash needs no request."""
    client_options = _get_client_options(options)
    try:
        return resolve_revision(repo_id, revision=revision, **client_options).resolved
    except HfHubHTTPError as error:
        # The client falls back to the cache after a server error, but not after a rate limit.
        if error.response.status_code == HTTPStatus.TOO_MANY_REQUESTS:
            with suppress(RevisionResolutionError):
                client_options["local_files_only"] = True
                cached = resolve_revision(repo_id, revision=revision, **client_options)
                logger.warning("The Hub answered 429. Using the cached commit %s of %s.", cached.resolved, repo_id)
                return cached.resolved
        raise


@dataclass
class ModelFiles:
    """The files of a local directory, or of one commit of a Hub repository."""

    path_or_repo_id: str
    commit: str | None = None  # None for a local directory
    subfolder: str = ""
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)  # may hold a token

    @property
    def is_offline(self) -> bool:
        """Whether this is a repository of which only the cached files are available."""
        return self.commit is not None and _get_client_options(self.options)["local_files_only"]

    def find_file(self, filename: str) -> Path | None:
        """Return the local path of `filename`, downloading it if needed, or None if it does not exist."""
        relative_path = Path(self.subfolder, filename).as_posix()
        if self.commit is None:
            path = Path(self.path_or_repo_id, relative_path)
            return path if path.is_file() else None
        client_options, force = _get_client_options(self.options), bool(self.options.get("force_download"))
        if not force and self._get_cache_entry(filename) is _CACHED_NO_EXIST:
            return None
        try:
            return Path(
                hf_hub_download(
                    self.path_or_repo_id, relative_path, revision=self.commit, force_download=force, **client_options
                )
            )
        except RemoteEntryNotFoundError:
            return None
        except LocalEntryNotFoundError as error:
            cause = error.__cause__ or error
            # A mirror may answer 404 without the header by which the client recognizes a missing file.
            is_not_found = isinstance(cause, HfHubHTTPError) and cause.response.status_code == HTTPStatus.NOT_FOUND
            if is_not_found or self.is_offline:
                return None
            raise ConnectionError(f"Cannot download {relative_path} from {self.path_or_repo_id}: {cause}") from error

    def _get_cache_entry(self, filename: str) -> Any:
        relative_path = Path(self.subfolder, filename).as_posix()
        return try_to_load_from_cache(self.path_or_repo_id, relative_path, self.options.get("cache_dir"), self.commit)

    def download_files(self, optional_names: Sequence[str], alternative_names: Sequence[str]) -> None:
        """Download `optional_names`, and then the first of `alternative_names` that exists.

        If one of the latter is cached, a network error raises only if the Hub lists an uncached file of
        `optional_names`. The cache may not record that a file does not exist, and must work during an outage.
        """
        if self.commit is None:
            return
        is_cached = any(map(self._is_cached, alternative_names))
        try:
            for name in optional_names:
                self.find_file(name)
            for name in alternative_names:
                if self.find_file(name) is not None:
                    break
        except ConnectionError:
            if not is_cached or self._lists_any_file([name for name in optional_names if not self._is_cached(name)]):
                raise

    def _is_cached(self, filename: str) -> bool:
        return self.commit is not None and isinstance(self._get_cache_entry(filename), str)

    def _lists_any_file(self, filenames: Sequence[str]) -> bool:
        """Whether the Hub lists one of `filenames`. False if it is unavailable."""
        token = self.options.get("token")
        try:
            repository = model_info(self.path_or_repo_id, revision=self.commit, token=token, timeout=LISTING_TIMEOUT)
        except HTTPError:
            logger.warning("The Hub is unavailable. Using only the cached files of %s.", self.path_or_repo_id)
            return False
        paths = {Path(self.subfolder, name).as_posix() for name in filenames}
        return any(sibling.rfilename in paths for sibling in repository.siblings or ())

    def download_tokenizer(self) -> None:
        """Download the files that `AutoTokenizer` would skip after a network error."""
        self.find_file("tokenizer_config.json")
        self.download_files(OPTIONAL_TOKENIZER_FILES, ["tokenizer.json"])
        if not self._is_cached("tokenizer.json"):
            self.download_files(["merges.txt"], VOCABULARY_FILES)

    def load_tokenizer(self, trust_remote_code: bool = False) -> Any:
        """Load the tokenizer. Call `download_tokenizer` first."""
        options = _get_client_options(self.options)
        options |= {"revision": self.commit, "subfolder": self.subfolder, "trust_remote_code": trust_remote_code}
        # Online, AutoTokenizer lists the repository twice even if every file is cached.
        if self._is_cached("tokenizer.json"):
            with suppress(OSError, ValueError, TypeError):  # a few classes need other files, such as spiece.model
                return AutoTokenizer.from_pretrained(self.path_or_repo_id, **options | {"local_files_only": True})
        return AutoTokenizer.from_pretrained(self.path_or_repo_id, **options)
