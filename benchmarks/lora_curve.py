"""Train the LoRA baseline, and append its validation accuracy by step to the recorded curves.

python -m benchmarks.lora_curve --data DATA/proofwriter --rate 7e-4 --steps 1300
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from relit_hf.autotrain.baselines import Baselines
from relit_hf.autotrain.recipes import Recipe
from relit_hf.options import DEFAULT_BACKBONE
from relit_hf.reading import read_split
from relit_hf.rows import to_rows

CURVES_PATH = Path(__file__).parent / "results" / "lora_curves.jsonl"


class ValidationCallback(TrainerCallback):
    def __init__(self, baselines: Baselines, eval_steps: int) -> None:
        self.baselines = baselines
        self.eval_steps = eval_steps
        self.accuracy_by_step: dict[int, float] = {}

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        if state.global_step % self.eval_steps == 0 or state.global_step == state.max_steps:
            self.accuracy_by_step[state.global_step] = self.baselines.score_model(model.eval())["accuracy"]
            print(state.global_step, self.accuracy_by_step[state.global_step], flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--rate", type=float, required=True)
    parser.add_argument("--steps", type=int, required=True, help="the length of the schedule")
    parser.add_argument("--every", type=int, default=100)
    parser.add_argument("--backbone", default=DEFAULT_BACKBONE)
    parser.add_argument("--output", type=Path, default=CURVES_PATH)
    args = parser.parse_args()

    train_rows, validation_rows = (to_rows(read_split(args.data, name)) for name in ("train", "validation"))
    recipe = Recipe.from_settings({"preset": "deduction", "backbone": args.backbone, "disable_tqdm": True})
    baselines = Baselines(recipe, train_rows, validation_rows, validation_rows)
    callback = ValidationCallback(baselines, args.every)
    with tempfile.TemporaryDirectory() as output_directory:
        trainer = baselines.create_lora_trainer(Path(output_directory), args.rate, max_steps=args.steps)
        trainer.add_callback(callback)
        trainer.train()
    record = {"rate": args.rate, "steps": args.steps, "device": trainer.args.device.type}
    with args.output.open("a", encoding="utf-8") as file:
        file.write(json.dumps({**record, "validation_accuracy": callback.accuracy_by_step}) + "\n")


if __name__ == "__main__":
    main()
