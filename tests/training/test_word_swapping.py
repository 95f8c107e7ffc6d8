"""`swap_words`: interchangeable words are permuted in each epoch."""

import random
import re

import pytest
import torch

from relit_hf import ReLITTrainer, pack_dataset
from relit_hf.training.word_swap import WordSwap
from tests.tiny import COLORS, NAMES, create_quick_arguments, create_tiny_model, make_copy_rows

NAME_GROUP = [name.lower() for name in NAMES]


def make_fact_rows(context_count):
    rng, rows = random.Random(0), []
    for _ in range(context_count):
        facts = [f"{name} is {rng.choice(COLORS)}." for name in rng.sample(NAMES, 3)]
        for question in (rng.choice(facts), f"{rng.choice(NAMES)} is {rng.choice(COLORS)}."):
            rows.append({"context": " ".join(facts), "question": question, "answer": str(question in facts)})
    return rows


def swap_first_row(rows):
    """Return the word groups and, for each of 24 epochs, the words of the first row and of its answers."""
    model = create_tiny_model("deduction")
    trees = [pack.tree for pack in pack_dataset(model, rows).packs]
    word_swap, variants = WordSwap(model.get_text_format(), trees, 0), []
    for epoch in range(24):
        tree = word_swap(trees[0], epoch)
        assert (tree.tokens == word_swap(trees[0], epoch).tokens).all()
        variants.append([re.findall(r"\w+", model.tokenizer.decode(ids)) for ids in (tree.tokens, tree.targets)])
    return sorted(sorted(group.words) for group in word_swap.groups), variants


def test_swap_applies_one_permutation_to_each_row():
    first_row = {"context": "Ann is red. Bob is blue. Cat is red.", "question": "Ann is blue.", "answer": "False"}
    groups, variants = swap_first_row([first_row, *make_fact_rows(200)])
    assert groups == [NAME_GROUP, sorted(COLORS)]
    for (_, ann, verb, red, bob, _, blue, cat, _, second_red, _, *question), answer_words in variants:
        assert len({ann, bob, cat} & set(NAMES)) == 3 and len({red, blue} & set(COLORS)) == 2
        assert [verb, second_red, *question] == ["is", red, ann, "is", blue] and answer_words == ["False"]
    assert len({tuple(words) for words, _ in variants}) > 12


@pytest.mark.parametrize("order_words", [sorted, list], ids=["fixed order", "context order"])
def test_swap_preserves_word_order_of_answers(order_words):
    rng, rows = random.Random(0), []
    for index in range(200):
        colors = rng.sample(COLORS, 3)
        context = " ".join(f"{rng.choice(NAMES)} is {color}." for color in colors)
        rows.append({"context": context, "question": "What", "answer": " ".join([*order_words(colors), str(index)])})
    groups, variants = swap_first_row(rows)
    assert sorted(COLORS) in groups and len({tuple(answer_words) for _, answer_words in variants}) > 2
    for words, answer_words in variants:
        assert answer_words[:3] == words[12:15] == order_words(words[3:10:3])


def test_swap_excludes_labels_and_rare_words():
    rows = [{**row, "answer": row["context"].split()[2][:-1]} for row in make_fact_rows(200)]
    assert swap_first_row(rows)[0] == [NAME_GROUP]
    assert swap_first_row(make_copy_rows(5))[0] == []


def test_swap_excludes_word_that_chat_answer_tokenizes_differently():
    pairs = [(row["context"], row["context"].split()[2][:-1]) for row in make_fact_rows(200)]
    rows = [{"messages": [{"role": "user", "content": f"So {text}"}], "answer": color} for text, color in pairs]
    assert swap_first_row(rows)[0] == [NAME_GROUP]


def test_swap_changes_input_ids_and_disables_feature_cache(tmp_path):
    batches = []
    for swap_words in (False, True):
        model = create_tiny_model()
        args = create_quick_arguments(tmp_path, swap_words=swap_words, max_steps=1, validation_share=0)
        model.register_forward_pre_hook(lambda _, __, inputs: batches.append(inputs), with_kwargs=True)
        ReLITTrainer(model, args, train_dataset=make_fact_rows(200)).train()
    plain_batch, swapped_batch = batches
    assert "features" in plain_batch and "features" not in swapped_batch
    assert torch.equal(plain_batch["labels"], swapped_batch["labels"])
    assert not torch.equal(plain_batch["input_ids"], swapped_batch["input_ids"])


def test_swap_differs_between_epochs_with_persistent_workers():
    workers = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    args = create_quick_arguments("out", swap_words=True, train_sampling_strategy="sequential", **workers)
    trainer = ReLITTrainer(create_tiny_model("deduction"), args, train_dataset=make_fact_rows(200))
    loader = trainer.get_train_dataloader()
    first_epoch, second_epoch = (torch.cat([batch["input_ids"].flatten() for batch in loader]) for _ in range(2))
    assert first_epoch.shape == second_epoch.shape and not torch.equal(first_epoch, second_epoch)
