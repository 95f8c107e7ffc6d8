"""Saving and pushing for `ReLITTrainer`: the adapter, its card and its loss curves, without pickled arguments.

`Trainer` has no public hook for the private methods that are overridden here. tests/hub/test_upstream_contracts.py
checks their signatures.
"""

import logging
from functools import partial
from pathlib import Path
from typing import Any

from httpx2 import HTTPError, codes
from transformers import TrainingArguments

from ..data.writers import write_records
from ..hub.model_card import build_model_card
from ..hub.pushing import push_adapter, validate_hub_backbone
from ..hub.saved_adapter import CARD, LOSS_PLOT, LOSS_TABLE
from ..hub.saving import save_adapter, write_report
from ..hub.text_files import read_text, write_text

logger = logging.getLogger(__name__)


class SavingMixin:
    """Overrides the methods of `Trainer` that write files or push them."""

    _recovery_directory: Path | None = None  # replaces output_dir while a recovery checkpoint is written

    @staticmethod
    def validate_push(model: Any, args: TrainingArguments) -> None:
        validate_hub_backbone(model.config)
        if args.hub_strategy not in ("end", "every_save"):
            raise ValueError(
                f"hub_strategy must be end or every_save, not {args.hub_strategy.value}: ReLITTrainer pushes adapters "
                "and no checkpoints."
            )

    def init_hf_repo(self: Any, token: str | None = None, private: bool | None = None) -> None:
        """Create the repository. If the Hub is unavailable, log a warning: each push creates it too.

        Args:
            token: A token with write access. Defaults to `args.hub_token`.
            private: Whether a new repository is private. Defaults to `args.hub_private_repo`.
        """
        try:
            super().init_hf_repo(token, private)  # type: ignore[misc]
        except HTTPError as error:
            response = getattr(error, "response", None)
            if response is not None and response.is_client_error and response.status_code != codes.TOO_MANY_REQUESTS:
                raise  # such as an invalid token, which no retry would fix
            logger.warning("The Hub is unavailable, so the first push creates the repository. Cause: %s", error)

    def save_model(self: Any, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the adapter, its card and its loss curves. With `args.push_to_hub`, also push it.

        A failed push is logged and not raised.

        Args:
            output_dir: The target directory. Defaults to `args.output_dir`.
        """
        super().save_model(output_dir, _internal_call=True)  # type: ignore[misc]
        if self.args.push_to_hub and not _internal_call:
            self._push_or_warn("Model save")

    def _save(self: Any, output_dir: str | None = None, state_dict: Any = None) -> None:
        if not self.args.should_save:
            return
        directory = Path(output_dir or self.args.output_dir)
        is_checkpoint = directory.name == f"checkpoint-{self.state.global_step}"
        save_adapter(self.model.build_saved_adapter(state_dict, is_checkpoint), directory)
        loss_logs = [entry for entry in self.state.log_history if "task_loss" in entry]
        if loss_logs and not is_checkpoint:
            from ..inference.figures import plot_loss  # Matplotlib is slow to import

            records = [{name: entry[name] for name in ("step", "task_loss", "halting_loss")} for entry in loss_logs]
            write_report(directory / LOSS_TABLE, partial(write_records, records))
            write_report(directory / LOSS_PLOT, plot_loss(records).savefig)

    def save_recovery_checkpoint(self: Any, directory: Path) -> None:
        """Save a checkpoint inside `directory`. It is not pushed, and does not count towards `save_total_limit`."""
        self._recovery_directory = directory
        try:
            self._save_checkpoint(self.model_wrapped, trial=None)
        finally:
            self._recovery_directory = None

    def _get_output_dir(self: Any, trial: Any) -> str:
        return str(self._recovery_directory or super()._get_output_dir(trial))  # type: ignore[misc]

    def _push_from_checkpoint(self: Any, checkpoint_folder: str) -> None:
        """Skips the last step, whose adapter `train` pushes after calibration."""
        should_push = self.args.hub_strategy != "end" and self._recovery_directory is None
        if should_push and self.state.global_step < self.state.max_steps:
            self._push_or_warn(f"Training in progress, step {self.state.global_step}")

    def push_final_adapter(self: Any) -> None:
        """Save and push at the end of `train`. A failed push is logged and not raised."""
        self.save_model(_internal_call=True)
        self._push_or_warn("End of training")

    def push_to_hub(
        self: Any,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card_fields: Any,
    ) -> Any:
        """Save the adapter, then push it and its card in one commit.

        Args:
            commit_message: The message of the commit.
            blocking: Whether to wait for the upload.
            token: A token with write access. Defaults to `args.hub_token`.
            revision: The branch to push to. Defaults to `args.hub_revision`.
            private: Whether a new repository is private. Defaults to `args.hub_private_repo`.
            **card_fields: Passed to `create_model_card`.

        Returns:
            The `CommitInfo`, or a `Future` of it if `blocking` is False. None outside the main process.
        """
        self.save_model(_internal_call=True)
        self.create_model_card(**card_fields)
        return self._push_adapter(commit_message, token, revision, private, blocking=blocking, card_fields=card_fields)

    def _push_or_warn(self: Any, commit_message: str) -> None:
        try:
            self._push_adapter(commit_message)
        except Exception as error:  # Trainer's background uploads propagate no exception either
            logger.warning("The push to the Hub failed. Retry with trainer.push_to_hub(). Cause: %s", error)

    def _push_adapter(
        self: Any,
        commit_message: str | None,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **options: Any,
    ) -> Any:
        args = self.args
        self.callback_handler.on_push_begin(args, self.state, self.control)
        if not self.is_world_process_zero():
            return None
        return push_adapter(
            self.model.build_saved_adapter(),
            self.hub_model_id or args.hub_model_id or Path(args.output_dir).absolute().name,
            token=token or args.hub_token,
            revision=revision or args.hub_revision,
            private=args.hub_private_repo if private is None else private,
            commit_message=commit_message,
            **options,
        )

    def create_model_card(self: Any, **card_fields: Any) -> None:
        """Write the model card to `args.output_dir`, keeping any metadata and text that the user added.

        Args:
            **card_fields: The arguments of `Trainer.create_model_card`, such as `license` and `dataset_tags`.
        """
        path = Path(self.args.output_dir, CARD)
        if self.is_world_process_zero() and (
            card := build_model_card(self.model.build_saved_adapter(), None, card_fields, read_text(path))
        ):
            write_text(path, card)
