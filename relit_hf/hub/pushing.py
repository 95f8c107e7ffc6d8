"""Uploading an adapter to the Hub."""

import logging
import tempfile
from collections.abc import Mapping
from http import HTTPStatus
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError

from ..configuration_relit import ReLITConfig
from .atomic_write import list_files
from .manifest import MANIFEST, OPTIONAL_FILES, parse_manifest, write_manifest
from .model_card import build_model_card
from .saved_adapter import CARD, CONFIG, SavedAdapter
from .saving import validate_model_type, write_model_files
from .text_files import read_text, write_text

logger = logging.getLogger(__name__)


def validate_hub_backbone(config: ReLITConfig) -> None:
    if config.backbone_name is None:
        raise ValueError(
            "backbone_name is None: the adapter's backbone is not on the Hub, so nobody else could load it. Push the "
            "backbone, then call model.name_backbone('owner/name')."
        )


def push_adapter(
    saved: SavedAdapter,
    repo_id: str,
    *,
    token: str | bool | None = None,
    private: bool | None = None,
    revision: str | None = None,
    create_pr: bool = False,
    card_fields: Mapping[str, Any] | None = None,
    blocking: bool = True,
    commit_message: str | None = None,
    commit_description: str | None = None,
) -> Any:
    """Upload the adapter and its card in one commit. Returns its `CommitInfo`, or a future unless `blocking`."""
    config = saved.config
    validate_hub_backbone(config)
    if config.answer_labels or config.answer_token_ids:
        published = f"its {len(config.answer_labels)} labels" if config.answer_labels else "its answers' tokens"
        logger.warning("The adapter's config.json holds %s. Anyone who can read %s can see them.", published, repo_id)
    api, temporary_directory = HfApi(token=token), tempfile.TemporaryDirectory()
    staging = Path(temporary_directory.name)
    write_model_files(saved, staging)  # before the upload, during which training may change the weights
    write_manifest(staging, list_files(staging))

    def upload_files() -> Any:
        with temporary_directory:
            full_repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
            if revision is not None and not revision.startswith("refs/pr"):
                _create_branch(api, full_repo_id, revision, create_pr)
            remote_names = set(api.list_repo_files(full_repo_id, revision=revision))
            remote_config, remote_card, remote_manifest = (
                _download_text(api, full_repo_id, name, revision) if name in remote_names else ""
                for name in (CONFIG, CARD, MANIFEST)
            )
            validate_model_type(remote_config, full_repo_id)
            if (card := build_model_card(saved, full_repo_id, card_fields, remote_card)) is not None:
                write_text(staging / CARD, card)
            names = list_files(staging)
            obsolete_names = (parse_manifest(remote_manifest, remote_config) & OPTIONAL_FILES & remote_names) - names
            operations: list[CommitOperation] = [CommitOperationAdd(name, staging / name) for name in sorted(names)]
            operations += [CommitOperationDelete(name) for name in sorted(obsolete_names)]
            # upload_folder cannot open a pull request against a branch.
            return api.create_commit(
                full_repo_id,
                operations,
                commit_message=commit_message or "Upload a ReLIT adapter",
                commit_description=commit_description,
                revision=revision,
                create_pr=create_pr,
            )

    return upload_files() if blocking else api.run_as_future(upload_files)


def _create_branch(api: HfApi, repo_id: str, branch: str, create_pr: bool) -> None:
    try:
        api.create_branch(repo_id, branch=branch, exist_ok=True)
    except HfHubHTTPError as error:
        # A pull request against an existing branch needs no write access.
        if not create_pr or error.response.status_code != HTTPStatus.FORBIDDEN:
            raise


def _download_text(api: HfApi, repo_id: str, filename: str, revision: str | None) -> str:
    """Return the current remote content, never a stale cached one."""
    return read_text(Path(api.hf_hub_download(repo_id, filename, revision=revision, force_download=True)))
