"""`relit demo`: train on short chains, and show that more thinking steps solve longer ones, also in a sentence."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ..problems import generate_chains, generate_routes
from ..rows import Row, to_rows
from .arguments import add_model_arguments, parse_positive_int, select_options
from .loading import set_up_pytorch
from .terminal import supports_color

TRAIN_DEPTHS = (1, 2, 3, 4)
TEST_DEPTHS = (2, 4, 8, 16, 32, 64)
REPORTED_STEPS = (4, 8, 16, 32, 64, 128)
TEST_CONTEXT_COUNT = 20
MAX_ANSWER_TOKENS = 32
SETTINGS = {"preset": "links", "max_steps": 500, "max_minutes": 2.5}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--output", type=Path, metavar="DIR", help="where to save the first adapter")
    parser.add_argument("--overwrite", action="store_true", help="replace an adapter in the output directory")
    parser.add_argument(
        "--contexts", type=parse_positive_int, default=4000, metavar="N", help="training contexts (default: 4000)"
    )
    parser.add_argument("--seed", type=int, metavar="N")
    add_model_arguments(parser)


def run_command(args: Namespace) -> None:
    set_up_pytorch()
    from ..autotrain.output_directory import lock_output_directory

    if args.output is None:
        with TemporaryDirectory() as output_directory:
            _show_depth(args, Path(output_directory))
    else:
        with lock_output_directory(args.output, args.overwrite):
            _show_depth(args, args.output)
    with TemporaryDirectory() as output_directory:
        _show_long_answer(args, Path(output_directory))


def _train_adapter(args: Namespace, rows: list[Row], output_directory: Path) -> Any:
    from ..autotrain.recipes import Recipe
    from ..autotrain.run import run_recipe

    recipe = Recipe.from_settings(SETTINGS | select_options(args, "backbone", "seed", "thinking_steps"))
    return run_recipe(recipe, rows, None, output_directory)[1].model


def _show_depth(args: Namespace, output_directory: Path) -> None:
    from ..evaluation.scores import evaluate_model
    from ..inference.trace import trace

    seed = args.seed or 0
    train_rows = to_rows(generate_chains(args.contexts, seed, TRAIN_DEPTHS))
    print(f"Training on {len(train_rows):,} questions about routes of at most {max(TRAIN_DEPTHS)} roads.", flush=True)
    model = _train_adapter(args, train_rows, output_directory)

    print("\nAccuracy on routes between other towns, by thinking steps. Chance is 50%.")
    print(f"roads{''.join(f'{steps:>7}' for steps in REPORTED_STEPS)}   until converged")
    for depth in TEST_DEPTHS:
        report = evaluate_model(model, generate_chains(min(args.contexts, TEST_CONTEXT_COUNT), seed + depth, [depth]))
        accuracy_by_steps = report["accuracy_by_steps"]  # ends at the step where all rows have converged
        cells = "".join(f"{accuracy_by_steps[min(steps, len(accuracy_by_steps))]:7.0%}" for steps in REPORTED_STEPS)
        print(f"{depth:>5}{cells}{report['accuracy']:7.0%} in {report['mean_steps']:.0f} steps", flush=True)

    example = generate_chains(1, seed + 1, [6])[0]
    thinking_trace = trace(model, example["question"], example["context"])
    print(f"\nQuestion: {example['question']}\n{thinking_trace.text(supports_color())}")


def _show_long_answer(args: Namespace, output_directory: Path) -> None:
    from transformers import TextStreamer

    seed = args.seed or 0
    print("\nTraining a second adapter on such routes, to answer with a sentence.", flush=True)
    model = _train_adapter(args, to_rows(generate_routes(args.contexts, seed, TRAIN_DEPTHS)), output_directory)
    depth = max(TEST_DEPTHS)
    example = generate_routes(1, seed + depth, [depth])[0]
    print(f"\nAmong {2 * depth} shuffled roads, on a route of {depth}: {example['question']}")
    print(f"Expected:  {example['answer']}\nGenerated:", end="", flush=True)
    inputs = model.tokenizer(model.format_prompt(example["question"], example["context"]), return_tensors="pt")
    streamer = TextStreamer(model.tokenizer, skip_prompt=True, skip_special_tokens=True)
    model.generate(**inputs.to(model.device), max_new_tokens=MAX_ANSWER_TOKENS, streamer=streamer)
