"""Synthetic pretraining (the `primer` argument) on generated problems, for training sets with few rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers import TrainingArguments

from ..configuration_relit import ReLITConfig, Role
from ..modeling_relit import ReLITForCausalLM
from ..problems import generate_families, generate_places, generate_problems
from ..rows import Row, to_rows
from .arguments import AUTO, ReLITOptions, ReLITTrainingArguments

PROOF_DEPTH = 4
# These primers are mixed into the training rows. Their answers count only where they are among the labels.
HINTED_PRIMERS = {"places": generate_places, "families": generate_families}
CONTEXTS, MAX_ROWS_FOR_PRIMER = 10_000, 10_000
MAX_TOKENS_PER_WORD, MIN_WINDOW = 1.5, 512
SHARED_ARGUMENTS = {"output_dir", "seed", "bf16", "fp16", "use_cpu", "disable_tqdm"}
SHARED_ARGUMENTS |= {"activation_checkpointing", "ddp_backend", "ddp_find_unused_parameters"}


def choose_primer_size(model: ReLITForCausalLM, row_count: int) -> int:
    """Return the context count for `row_count` training rows: 0 unless a primer can run and is likely to help."""
    if not (0 < row_count <= MAX_ROWS_FOR_PRIMER and model.adapter.is_untrained and model.get_text_format().marker):
        return 0
    text = " ".join(row["context"] for row in generate_problems(20, 0, PROOF_DEPTH, varied=True))
    token_ids = model.tokenizer.encode(text, add_special_tokens=False, verbose=False)
    max_token_count = MAX_TOKENS_PER_WORD * len(text.split())
    covers_english = model.tokenizer.unk_token_id not in token_ids and len(token_ids) <= max_token_count
    fits_window = (model.model.backbone.window or MIN_WINDOW) >= MIN_WINDOW
    return CONTEXTS if covers_english and fits_window else 0


def generate_hinted_rows(config: ReLITConfig, options: ReLITOptions, seed: int) -> list[Row]:
    """Generate the rows of a primer in `HINTED_PRIMERS`. Any other primer gives an empty list."""
    if options.primer not in HINTED_PRIMERS:
        return []
    if not config.block_spec.encodes_words or not options.primer_contexts:
        raise ValueError(f"The primer {options.primer!r} needs the preset links, and a number of primer_contexts.")
    context_count = CONTEXTS if options.primer_contexts == AUTO else options.primer_contexts
    return to_rows(HINTED_PRIMERS[options.primer](context_count, seed))


def build_primer_arguments(args: TrainingArguments, context_count: int, ensemble_size: int) -> dict[str, Any]:
    """Build the arguments of a `ReLITTrainer` that trains each ensemble member for one epoch on generated contexts."""
    shared_arguments = {name: getattr(args, name) for name in SHARED_ARGUMENTS}
    primer_args = ReLITTrainingArguments(
        **shared_arguments, num_train_epochs=ensemble_size, weight_decay=0.1, validation_share=0
    )
    return {"args": primer_args, "train_dataset": generate_problems(context_count, args.seed, PROOF_DEPTH, varied=True)}


@contextmanager
def use_temporary_labels(config: ReLITConfig) -> Iterator[None]:
    """Clear `answer_labels`, and restore the learned and adjustable fields of `config` on exit."""
    saved_values = config.values(Role.LEARNED, Role.ADJUSTABLE)
    config.answer_labels = None
    try:
        yield
    finally:
        config.update(saved_values)
