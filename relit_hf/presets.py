"""The presets of `ReLITConfig`."""

from collections.abc import Mapping
from typing import Any

from .options import validate_names
from .readouts.registry import READOUTS

# Each preset lists the fields of `ReLITConfig` that it changes.
PRESETS: dict[str, dict[str, Any]] = {
    "general": {
        "readout": "injection",
        "block_type": "feedforward",
        "injection_layers": [0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0],
        "lora_rank": 16,
        "dropout": 0.3,
        "bidirectional_context": False,
        "thinking_steps": 1,
        "min_thinking_steps": 1,
        "overthink_rate": 0.0,
    },
    "text": {"taps": [0, 0.6, 0.8, 1.0], "gate": True, "pointer": True},
    "deduction": {
        "taps": [0],
        "sentences": True,
        "width": 96,
        "heads": 4,
        "conv_size": 4,
        "dropout": 0.0,
        "readout": "direct",
        "answer_cue": " =",
        "thinking_steps": 5,
        "min_thinking_steps": 3,
    },
    "links": {
        "block_type": "links",
        "taps": [0],
        "sentences": True,
        "width": 48,
        "heads": 4,
        "dropout": 0.0,
        "readout": "direct",
        "thinking_steps": 8,
        "min_thinking_steps": 5,
        "overthink_rate": 0.0,
    },
    "inference": {
        "taps": [0.5, 0.6, 0.7],
        "readout": "direct",
        "heads": 4,
        "conv_size": 0,
        "copy_keys": False,
        "contrast": True,
        "dropout": 0.5,
        "label_smoothing": 0.3,
        "prompt_template": 'Text: "{context}"\nIn other words, "{question}" This is',
    },
    "paper": {
        "taps": [1.0],
        "readout": "direct",
        "width": None,
        "conv_size": 0,
        "copy_keys": False,
        "bidirectional_context": False,
        "thinking_steps": 9,
        "round_steps": 3,
        "gradient_steps": 1,
        "overthink_rate": 0.0,
        "damping": False,
        "noise": 0.1,
    },
}
HEAD_OPTIONS = (
    "taps",
    "gate",
    "pointer",
    "contrast",
    "sentences",
    "bidirectional_context",
    "round_steps",
    "gradient_steps",
    "overthink_rate",
)


def get_preset_values(preset: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that `preset` changes. `general` has a residual readout if `options` ask for what only a head has."""
    validate_names([preset], PRESETS, "preset")
    needs_head = any(options.get(name) for name in HEAD_OPTIONS) or options.get("members", 1) != 1
    needs_head = needs_head or options.get("block_type") in ("attention", "links")
    needs_head = needs_head or "conv_size" in options or "copy_keys" in options
    if preset == "general" and options.get("readout", "residual" if needs_head else "injection") != "injection":
        return dict(READOUTS.get(options.get("readout", ""), READOUTS["residual"]).default_values)
    return PRESETS[preset]
