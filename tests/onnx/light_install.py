"""Running commands in a process that cannot import the packages that the light install lacks."""

import json
import subprocess
import sys

MISSING_PACKAGES = "torch transformers datasets peft accelerate pyarrow pandas huggingface_hub safetensors onnx sklearn"


def run_light_commands(*commands, rows):
    """Run each argument list in `commands`, with `rows` as JSON Lines on standard input."""
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({MISSING_PACKAGES.split()}))\n"
        f"from relit_hf.cli.main import main; list(map(main, {commands!r}))"
    )
    lines = "\n".join(map(json.dumps, rows))
    return subprocess.run([sys.executable, "-c", script], input=lines, capture_output=True, text=True, check=True)
