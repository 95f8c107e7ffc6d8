import random

import pytest
import torch
from transformers import AutoModel

from relit_hf import ReLITCollator, ReLITTrainer, get_relit_model, pack_dataset
from relit_hf.data.collator import PackedRow
from tests.tiny import (
    assert_close,
    create_quick_arguments,
    create_tiny_config,
    create_tiny_model,
    make_copy_rows,
    make_random_ids,
)

# Free text that repeats words of its own context, and of the other question about it.
ROWS = [
    {**row, "question": question, "answer": f"{row['answer']} Bob colour {index} {len(question)}"}
    for index, row in enumerate(make_copy_rows(3))
    for question in ("What colour?", "Bob is")
]


def test_pointer_adds_gains_only_to_logits_of_previous_tokens():
    model, ids = create_tiny_model("text"), torch.tensor([[7, 9, 7, 11]])
    gain = model.adapter.pointer.gain
    torch.nn.init.zeros_(gain.weight)
    initial_logits = model(ids).logits
    torch.nn.init.constant_(gain.bias, 0.5)
    logit_deltas = (model(ids).logits - initial_logits)[0]
    assert [row.nonzero()[:, 0].tolist() for row in logit_deltas] == [[7], [7, 9], [7, 9], [7, 9, 11]]
    assert_close(logit_deltas.sum(-1), gain.bias.sum().expand(4))


def test_restricted_vocabulary_matches_full_logits():
    model, ids = create_tiny_model("text"), make_random_ids(2, 9)
    vocabulary = torch.tensor([ids[1, 2], 1, ids[0, 4], 0])
    assert_close(model(ids, vocabulary=vocabulary).logits, model(ids).logits[..., vocabulary])


def test_packed_logits_match_unpacked():
    model = create_tiny_model("text")
    dataset = pack_dataset(model, ROWS)
    batch = ReLITCollator(model)([PackedRow(tree, dataset.packed_for) for tree in dataset.trees])
    unpacked_logits = []
    for row in (ROWS[index] for pack in dataset.packs for index in pack.row_indices):
        (answer,) = model.get_text_format().tokenize_answers([row["answer"]])
        prompt = model.tokenizer.encode(model.format_prompt(row["question"], row["context"]))
        unpacked_logits.append(model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 :])
    assert len(dataset) < len(ROWS)
    assert_close(model(**batch).logits[batch["labels"] != -100], torch.cat(unpacked_logits))


def test_chunked_outputs_preserve_logits_and_gradients(monkeypatch):
    model, ids = create_tiny_model("text", dropout=0.0, overthink_rate=0.0).train(), make_random_ids(2, 9)
    labels = ids.masked_fill(torch.arange(9) < torch.tensor([[3], [6]]), -100)
    results = []
    for chunk_size in (9, 2):
        monkeypatch.setattr("relit_hf.readouts.head.pointer.OUTPUT_CHUNK_SIZE", chunk_size)
        output = model(ids, labels=labels)
        results.append([output.logits, *torch.autograd.grad(output.loss, model.adapter.pointer.key.weight)])
    for expected, chunked in zip(*results, strict=True):
        assert expected.any()
        assert_close(expected, chunked)


def test_training_loss_is_weighted_mean_of_step_losses():
    model = create_tiny_model("text", dropout=0.0, thinking_steps=2, min_thinking_steps=1, overthink_rate=0.0)
    batch = ReLITCollator(model)(list(pack_dataset(model, ROWS)))
    first, second = (model(**batch, thinking_steps=steps).loss for steps in (1, 2))
    assert_close(model.train()(**batch).task_loss, (first + 2 * second) / 3)


def test_pointer_copies_unseen_tokens_and_reloads(backbone_directory, tmp_path):
    def make_rows(letters, count):
        sampled_letters = random.Random(0).choices(letters, k=count)
        return [
            {"question": f"Ann {'is ' * (index % 4)}={letter} Bob", "answer": f"={letter}"}
            for index, letter in enumerate(sampled_letters)
        ]

    accuracy = {}
    for has_pointer in (False, True):
        torch.manual_seed(0)
        model = get_relit_model(
            backbone_directory, create_tiny_config("text", taps=[0, 1], pointer=has_pointer, thinking_steps=1)
        )
        arguments = create_quick_arguments(tmp_path, max_steps=80, learning_rate=2e-2, answers="text")
        data = {
            "train_dataset": make_rows("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOP", 400),
            "eval_dataset": make_rows("QRSTUVWXYZ", 40),
        }
        ReLITTrainer(model, arguments, **data).train()
        accuracy[has_pointer] = model.config.evaluation["accuracy"]
    assert accuracy[False] < 0.2 and accuracy[True] > 0.7
    model.save_pretrained("saved")
    ids = make_random_ids(1, 6)
    assert_close(AutoModel.from_pretrained("saved")(ids).logits, model(ids).logits)


def test_pointer_rejects_unsupported_entry_points():
    model, ids = create_tiny_model("text"), make_random_ids(1, 6)
    with pytest.raises(ValueError, match="pointer acts on the logits"):
        model.base_model(ids)
    with pytest.raises(ValueError, match="cannot take inputs_embeds"):
        model(inputs_embeds=model.get_input_embeddings()(ids))
    with pytest.raises(ValueError, match="needs pointer=False"):
        create_tiny_config("text", members=2)


def test_pointer_is_sharpened_only_past_trained_length():
    model, ids = create_tiny_model("text"), make_random_ids(2, 16)
    initial_logits = model(ids).logits
    model.config.trained_length = 4
    logits = model(ids).logits
    assert_close(logits[:, :4], initial_logits[:, :4])
    assert (logits[:, 4:] != initial_logits[:, 4:]).any(-1).all()
    padded_ids = torch.nn.functional.pad(ids, (3, 0))
    assert_close(model(padded_ids, attention_mask=padded_ids != 0).logits[:, 3:], logits)

    model.config.trained_length = None
    model.adapter.pointer.query.weight.data *= 2  # log 16 / log 4
    assert_close(model(ids).logits[:, -1], logits[:, -1])
