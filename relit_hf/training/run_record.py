"""The record of a training run for the model card: row count, data fingerprint, settings and seed."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import MISSING, fields
from enum import Enum
from typing import Any

import xxhash
from transformers import TrainingArguments

from ..configuration_relit import ReLITConfig, Role
from ..options import PRETRAINED_NAME
from ..pretrained.relabel import needs_conversion
from ..rows import Row
from .arguments import REPORTING_ARGUMENT_PATTERN, ReLITTrainingArguments

EARLIER_ADAPTER = "EARLIER_ADAPTER"  # placeholder for the path of the initial adapter
LOCAL_BACKBONE = "YOUR_BACKBONE"  # placeholder for the path of a local backbone
EXCLUDED_SETTINGS = ("output_dir", "deepspeed", "fsdp_config", "accelerator_config")  # these may contain paths


def hash_rows(rows: Iterable[Row]) -> str:
    digest = xxhash.xxh3_128()
    for row in rows:
        digest.update(
            f"{row.context}\0{row.messages or row.question}\0{row.answer}\0{row.hints}{row.choices}\0".encode()
        )
    return digest.hexdigest()


def build_run_record(rows: Sequence[Row], settings: Mapping[str, Any], config: ReLITConfig) -> dict[str, Any]:
    """Build `config.training_run` from recipe `settings`. It is pushed, so it omits paths and access tokens."""
    recorded_settings = {
        name: value.value if isinstance(value, Enum) else value
        for name, value in settings.items()
        if name not in EXCLUDED_SETTINGS and not REPORTING_ARGUMENT_PATTERN.fullmatch(name)
    }
    if "start_from" not in recorded_settings:  # start_from determines the backbone
        recorded_settings = {"backbone": config.backbone_name or LOCAL_BACKBONE, **recorded_settings}
        recorded_settings |= {"revision": config.backbone_revision} if config.backbone_revision else {}
    recorded_settings = json.loads(json.dumps(recorded_settings, default=lambda _: None))
    return {"rows": len(rows), "fingerprint": hash_rows(rows), "settings": recorded_settings}


def get_changed_settings(config: ReLITConfig, args: TrainingArguments, is_trained: bool) -> dict[str, Any]:
    """Return the recipe of a run from Python: the preset, the seed, and each value that differs from its default."""
    preset_config, default_args = ReLITConfig(config.preset), ReLITTrainingArguments()
    config_values = config.values(Role.ARCHITECTURE, Role.PROMPT, Role.ADJUSTABLE)
    changed_settings = {name: value for name, value in config_values.items() if value != getattr(preset_config, name)}
    for name in (field.name for field in fields(ReLITTrainingArguments) if field.init and field.default is not MISSING):
        if hasattr(args, name) and (value := getattr(args, name)) != getattr(default_args, name):
            changed_settings[name] = value
    if is_trained:
        inherited = config.defaults(Role.ARCHITECTURE, Role.PROMPT)
        overrides = {name: value for name, value in changed_settings.items() if name not in inherited}
        return {
            "start_from": PRETRAINED_NAME if needs_conversion(config) else EARLIER_ADAPTER,
            **overrides,
            "seed": args.seed,
        }
    return {"preset": config.preset, **changed_settings, "seed": args.seed}
