"""`relit train` with no flags on few rows, where it starts from the pretrained adapter.

python -m benchmarks.few_rows --data DATA/proofwriter --rows 500
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

from relit_hf import evaluate_model
from relit_hf.autotrain.recipes import Recipe
from relit_hf.autotrain.run import run_recipe
from relit_hf.reading import read_splits
from relit_hf.rows import to_rows

from .evidence import configure_benchmark_process


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", required=True, help="a directory with train and test splits")
    parser.add_argument("--rows", type=int, help="use only the first training rows")
    args = parser.parse_args()
    configure_benchmark_process()
    splits, start_time = read_splits(args.data), time.perf_counter()
    with tempfile.TemporaryDirectory() as output_directory:
        train_rows = to_rows(splits["train"])[: args.rows]
        recipe, trainer = run_recipe(
            Recipe.from_settings({"disable_tqdm": True}), train_rows, None, Path(output_directory)
        )
    result = {
        "rows": len(train_rows),
        "seconds": round(time.perf_counter() - start_time),
        "from_pretrained": bool(recipe.start_from),
    }
    print(json.dumps(result | {"test": evaluate_model(trainer.model, splits["test"])["accuracy"]}))


if __name__ == "__main__":
    main()
