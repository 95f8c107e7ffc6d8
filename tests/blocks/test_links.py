"""The link block: word links, convergence, auxiliary labels and memory use."""

import json
import logging
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModel, Trainer, TrainingArguments, pipeline

from relit_hf import (
    ReLITCollator,
    ReLITConfig,
    ReLITTrainer,
    answer,
    calibrate_halting,
    evaluate_model,
    fixed_point_report,
    get_relit_model,
    pack_dataset,
    predict,
    trace,
)
from relit_hf.blocks.links.distance_labels import FAR, UNREACHED, add_distance_labels
from relit_hf.blocks.links.sampler import SameContextSampler
from relit_hf.blocks.links.word_graph import build_graph
from relit_hf.blocks.links.word_layout import LINKS
from relit_hf.cli.main import main
from relit_hf.problems import generate_chains
from relit_hf.text.prompt_words import uses_inflection
from relit_hf.text.words import hash_words
from tests.tiny import (
    assert_close,
    create_model_for_rows,
    create_quick_arguments,
    create_tiny_backbone,
    create_tiny_model,
    create_tiny_tokenizer,
)


def make_chain_rows(*arguments, **options):
    """Chain problems whose labels are one token each for the tiny tokenizer."""
    return [{**row, "answer": str(row["answer"] == "Yes")} for row in generate_chains(*arguments, **options)]


FIXTURES = Path(__file__).parents[1] / "fixtures" / "formats"
ROWS = make_chain_rows(8)
DEEP_ROWS = make_chain_rows(10, seed=1, depths=[12])


@pytest.fixture
def trained_model():
    """An adapter that was saved after `train_on_short_chains`."""
    return AutoModel.from_pretrained(FIXTURES / "format-6-links", backbone=FIXTURES / "backbone")


def train_on_short_chains():
    model = get_relit_model(FIXTURES / "backbone", ReLITConfig("links"), tokenizer=create_tiny_tokenizer())
    args = create_quick_arguments("out", max_steps=450, per_device_train_batch_size=24, validation_share=0)
    ReLITTrainer(model, args, train_dataset=make_chain_rows(2000, depths=(1, 2, 3))).train()
    return model


def find_words(model, question, context):
    text_format = model.get_text_format()
    return text_format.find_prompt_words(text_format.tokenize([text_format.format_prompt(question, context)])[0])


def predict_probabilities(model, rows, **options):
    return torch.tensor([list(prediction.probabilities.values()) for prediction in predict(model, rows, **options)])


@pytest.mark.slow
def test_extra_steps_generalize_to_deeper_chains():
    trained_model = train_on_short_chains()
    assert evaluate_model(trained_model, DEEP_ROWS, thinking_steps=8)["accuracy"] < 0.7
    report = evaluate_model(trained_model, DEEP_ROWS)
    assert report["accuracy"] >= 0.9 and report["mean_steps"] > 12 and not report["unsettled"]


def test_rows_halt_independently_and_are_removed_from_batch(trained_model):
    start, end = DEEP_ROWS[0]["question"][:-1].split()[4::2]
    rows, chunk_counts = [{**DEEP_ROWS[0], "question": f"Can you drive from {end} to {start}?"}, DEEP_ROWS[0]], []
    unbatched = [predict(trained_model, [row])[0] for row in rows]
    trained_model.adapter.block.register_forward_hook(lambda _, __, z: chunk_counts.append(len(z)))
    batched = predict(trained_model, rows)
    assert [prediction.steps for prediction in batched] == [prediction.steps for prediction in unbatched]
    assert batched[0].steps + 5 < batched[-1].steps and chunk_counts[-1] < chunk_counts[0]


def test_answer_is_invariant_to_distractors_and_sentence_order(trained_model):
    distractors = " ".join(row["context"] for row in make_chain_rows(100, seed=7, depths=[2])[::2])
    rows = ROWS[:4]
    assert not {word for row in rows for word in row["question"][:-1].split()[4::2]} & set(distractors.split())
    expected = [row["answer"] for row in rows]
    assert answer(trained_model, [{**row, "context": f"{distractors} {row['context']}"} for row in rows]) == expected
    reversed_rows = [{**row, "context": ". ".join(row["context"][:-1].split(". ")[::-1]) + "."} for row in rows]
    assert_close(predict_probabilities(trained_model, reversed_rows), predict_probabilities(trained_model, rows))


def test_unconverged_row_is_reported(trained_model, capsys):
    with pytest.warns(UserWarning, match="did not converge"):
        shallow, deep = predict(trained_model, [ROWS[0], DEEP_ROWS[0]], thinking_steps=9, halt_threshold=0.9)
    assert shallow.settled and not deep.settled and deep.steps == 9
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, [ROWS[0], DEEP_ROWS[0]])))
    with pytest.warns(UserWarning):
        options = [f"--backbone={FIXTURES / 'backbone'}", "--thinking-steps=9", "--halt-threshold=0.9"]
        main(["predict", str(FIXTURES / "format-6-links"), "--data=rows.jsonl", *options])
    assert [json.loads(line)["settled"] for line in capsys.readouterr().out.splitlines()] == [True, False]


def test_step_limit_grows_with_sentence_count():
    model = create_model_for_rows(ROWS, "links", halt_threshold=0.9999999)
    for weight in model.adapter.block.steps.parameters():
        torch.nn.init.normal_(weight, std=2)  # so that the state never converges
    with pytest.warns(UserWarning, match="did not converge"):
        predictions = predict(model, [{"question": "So?", "context": "A is B. " * count} for count in (2, 20)])
    assert [(prediction.steps, prediction.settled) for prediction in predictions] == [(20, False), (56, False)]


def test_tensor_sizes_are_linear_in_context_length():
    class MaxTensorSize(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.size = max(self.size, result.untyped_storage().nbytes() if torch.is_tensor(result) else 0)
            return result

    model, sizes = create_model_for_rows(ROWS, "links"), []
    for depth in (100, 800):
        row = make_chain_rows(1, depths=[depth])[0]
        inputs = model.tokenizer(model.format_prompt(row["question"], row["context"]), return_tensors="pt")
        with MaxTensorSize() as recorder:
            predict(model, [row], thinking_steps=2)
            model.generate(**inputs, thinking_steps=2, choices=None, return_dict_in_generate=True)
        sizes.append(recorder.size)
    assert sizes[1] < 10 * sizes[0]


def test_trace_highlights_path_in_order(trained_model):
    context = "Mox leads to Ral. Ben leads to Kux. Kux leads to Mox. <b>Zor</b> leads to Fam. Ral leads to Tin."
    answer_trace = trace(trained_model, "Can you drive from Ben to Fam?", context)
    steps = {word: step for word, (step, _) in answer_trace.words.get_highlighted_words().items()}
    assert [steps.get(town) for town in ("Kux", "Mox", "Ral", "Tin", "Zor")] == [1, 2, 3, 4, None]
    assert "".join(answer_trace.words.pieces).strip() == context
    assert (
        f"Tin[{steps['Tin']}]" in str(answer_trace)
        and "\033" not in str(answer_trace)
        and "\033" in answer_trace.text(True)
    )
    assert "<b>" not in answer_trace._repr_html_() and "rgba" in answer_trace._repr_html_()
    assert "Mox" in [label.get_text() for label in answer_trace.figure().axes[1].get_yticklabels()]


def test_fixed_point_report_and_calibration_support_links(trained_model):
    report = fixed_point_report(trained_model, ROWS[:2], thinking_steps=20, starts=1, noise=0.01, iterations=4)
    assert report.z_change[-1] < report.z_change[0] / 10 and report.same_answer == 1 and len(report.spectral_radii) == 2
    calibrate_halting(trained_model, make_chain_rows(100, seed=3))
    assert trained_model.config.evaluation["accuracy"] > 0.9


@pytest.mark.parametrize(
    ("first", "second"),
    [("Packages", "package"), ("кошка", "кошки"), ("Straße", "STRASSE"), ("cafe\u0301", "café"), ("東京", "東 京")],
)
def test_mentions_match_in_any_case_script_and_inflection(first, second):
    assert hash_words(first, "auto") == hash_words(second, "auto")


def test_compound_names_have_distinct_hashes():
    assert len(set(hash_words("core-utils core-lib 10.0.0.1 10.0.0.2 A a", "auto"))) == 6


def test_stemming_is_enabled_only_for_inflected_names():
    names = [f"{a}{b}um" for a in "bcdfghjklm" for b in "aeiouy"]
    assert uses_inflection([f"All {name}s sing. Tom is a {name}." for name in names], "auto")
    assert not uses_inflection([f"{name} needs Tom. Does it need Tom?" for name in names], "auto")


def test_messages_pass_between_mentions_within_row():
    words = find_words(create_model_for_rows(ROWS, "links"), "So?", "red fox. old fox. red fox.")
    graph, word_indices = build_graph([words, words], LINKS)
    messages = torch.zeros(graph.row.numel(), len(LINKS))
    messages[word_indices[1]] = 1
    aggregated_messages = graph.aggregate_messages(messages)[word_indices]
    assert aggregated_messages[:, LINKS.index("word")].nonzero().flatten().tolist() == [1, 3, 5]
    assert aggregated_messages[:, LINKS.index("two words")].nonzero().flatten().tolist() == [1, 5]


def test_sentence_order_option_makes_logits_order_dependent():
    rows = [
        {"question": "Where is Ann?", "context": context}
        for context in ("Ann is up. Ann is down.", "Ann is down. Ann is up.")
    ]
    for sentence_order in (False, True):
        model = create_model_for_rows(ROWS, "links", sentence_order=sentence_order)
        first, second = predict_probabilities(model, rows, thinking_steps=4).log()
        assert torch.allclose(first, second, atol=1e-5) != sentence_order


def test_distance_labels_count_sentences_from_first_question_name():
    model = create_model_for_rows(ROWS, "links")
    prompts = [find_words(model, "Is Aa near Cc?", "Bb sees Cc. Aa sees Bb. Dd sees Ee.")]
    prompts += [find_words(model, f"Is x{n} near y{n}?", f"x{n} sees y{n}.") for n in range(300)]
    add_distance_labels(prompts)
    assert prompts[0]["hint"][:9].tolist() == [1, -1, FAR, 0, -1, 1, UNREACHED, -1, UNREACHED]


def make_hinted_rows(hints):
    return [
        {"context": "Old Ann is red. Bob sees Ann.", "question": "So?", "answer": label, "hints": hints}
        for label in "ababab"
    ]


@pytest.mark.parametrize("hints", [{"ann": "x", "old Ann": "y"}, '{"ann": "x", "old Ann": "y"}'])
def test_hints_add_loss_at_mentions_and_do_not_affect_predictions(hints):
    model = create_tiny_model("links")
    dataset = pack_dataset(model, make_hinted_rows(hints))
    assert dataset.trees[0].words["hint"][:7].tolist() == [-1, 1, -1, -1, -1, -1, 0]
    model.train()(**ReLITCollator(model)([dataset[0]])).loss.backward()
    assert model.adapter.block.hint_head.grad.any(1).nonzero().flatten().tolist() == [0, 1]
    model.eval()
    assert torch.equal(
        *(predict_probabilities(model, make_hinted_rows(value), thinking_steps=3) for value in (hints, None))
    )


def test_batch_without_answers_learns_from_auxiliary_labels():
    model = create_tiny_model("links")
    batch = ReLITCollator(model)([pack_dataset(model, make_hinted_rows({"ann": "x", "bob": "y"}))[0]])
    batch["shift_labels"].fill_(-100)
    model.train()(**batch).loss.backward()
    assert model.adapter.block.hint_head.grad.any()


def test_invalid_hints_are_reported(caplog):
    with pytest.raises(ValueError, match="Row 1: The hint 'Cat' names no word"):
        pack_dataset(create_tiny_model("links"), make_hinted_rows({"Cat": "x"}))
    with pytest.raises(ValueError, match=r"Row 1.*hints"):
        pack_dataset(create_tiny_model("links"), make_hinted_rows("{Ann"))
    with caplog.at_level(logging.WARNING):
        pack_dataset(create_tiny_model("deduction"), make_hinted_rows({"Ann": "x"}))
    assert "Only the link block learns from hints" in caplog.text


@pytest.mark.parametrize("options", [{}, {"pointer": True}, {"pointer": True, "decode_first_token": True}], ids=str)
def test_long_answers_are_causal_and_match_across_entry_points(options):
    rows = [{**row, "answer": row["question"][19:-1]} for row in ROWS]
    model = create_tiny_model("links", **options)
    ReLITTrainer(model, create_quick_arguments("out", answers="text", max_steps=20), train_dataset=rows).train()
    prompts = [model.format_prompt(row["question"], row["context"]) for row in rows[:4]]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the adapter is barely trained, so it neither converges nor ends its answers
        generator = pipeline("text-generation", model, tokenizer=model.tokenizer)
        texts = [
            output[0]["generated_text"].strip()
            for output in generator(prompts, max_new_tokens=6, return_full_text=False)
        ]
        assert answer(model, rows[:4], max_new_tokens=6) == texts
    ids = [model.tokenizer(f"{prompts[0]} ab{end}", return_tensors="pt").input_ids for end in "xy"]
    first, second = (model(input_ids, thinking_steps=4).logits for input_ids in ids)
    assert_close(first[:, :-1], second[:, :-1], 1e-6)
    assert not torch.allclose(first[:, -1], second[:, -1])


@pytest.mark.parametrize("decode_first_token", [False, True])
def test_decode_first_token_passes_first_token_through_decoder(decode_first_token):
    model = create_model_for_rows(ROWS, "links", pointer=True, decode_first_token=decode_first_token)
    expected = predict_probabilities(model, ROWS, thinking_steps=3)
    assert_close(torch.cat([predict_probabilities(model, [row], thinking_steps=3) for row in ROWS]), expected)
    torch.nn.init.normal_(model.adapter.block.decoder.down.weight)
    assert torch.allclose(predict_probabilities(model, ROWS, thinking_steps=3), expected) != decode_first_token
    with pytest.raises(ValueError, match="decode_first_token needs pointer=True"):
        ReLITConfig("links", decode_first_token=True)


def test_answer_attention_is_sharpened_past_trained_length():
    rows = [{**row, "answer": row["question"][19:-1]} for row in ROWS]
    model = create_tiny_model("links")
    ReLITTrainer(model, create_quick_arguments("out", answers="text", max_steps=1), train_dataset=rows).train()
    prompt = model.format_prompt(DEEP_ROWS[0]["question"], DEEP_ROWS[0]["context"])
    input_ids = model.tokenizer(f"{prompt} abc", return_tensors="pt").input_ids
    assert len(input_ids[0]) > 2 * model.config.trained_length
    logits, cache = model(input_ids, thinking_steps=2).logits, model(input_ids[:, :-1], thinking_steps=2).cache
    assert_close(model(input_ids[:, -1:], cache=cache, thinking_steps=2).logits[:, -1], logits[:, -1])
    model.config.trained_length = None
    assert not torch.allclose(model(input_ids, thinking_steps=2).logits[:, -1], logits[:, -1], atol=1e-3)


@pytest.mark.parametrize("options", [{}, {"taps": [0, 2]}, {"readout": "residual"}], ids=str)
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_stock_trainer_trains_and_saves_link_block(model_type, options):
    backbone = create_tiny_backbone(model_type, max_position_embeddings=512)
    model = get_relit_model(backbone, ReLITConfig("links", **options), tokenizer=create_tiny_tokenizer())
    args = TrainingArguments("out", max_steps=3, learning_rate=1e-2, use_cpu=True, disable_tqdm=True)
    trainer = Trainer(model, args, ReLITCollator(model), pack_dataset(model, ROWS))
    trainer.train()
    trainer.save_model()
    loaded = AutoModel.from_pretrained("out", backbone=create_tiny_backbone(model_type, max_position_embeddings=512))
    assert not loaded.adapter.is_untrained
    assert_close(*(predict_probabilities(candidate.eval(), ROWS, thinking_steps=4) for candidate in (model, loaded)))


def test_rare_word_embeddings_are_masked(trained_model):
    rows = [{"context": f"{a} leads to {b}.", "question": f"Can you drive from {a} to {b}?"} for a, b in ("XY", "QZ")]
    assert np.allclose(*predict_probabilities(trained_model, rows), atol=1e-5)


def test_link_block_rejects_invalid_options_and_inputs():
    with pytest.raises(ValueError, match="block_type='links' needs members=1"):
        ReLITConfig("links", members=2)
    with pytest.raises(ValueError, match="sentence_order is an option of block_type='links'"):
        ReLITConfig("deduction", sentence_order=True)
    model = create_model_for_rows(ROWS, "links")
    with pytest.raises(ValueError, match="stops before its end"):
        model(**model.tokenizer("Context: Ann.\nQuestion: Bob", return_tensors="pt"))
    with pytest.raises(ValueError, match=r"Row 1 has .* characters"):
        predict(model, [{"question": "So?", "context": "Ann is red. " * 10**6}])


def test_curriculum_starts_with_short_forward_rows():
    rows = make_chain_rows(300)
    dataset = pack_dataset(create_tiny_model("links"), rows)
    order = [index for index, _ in SameContextSampler(dataset, 10, seed=0, shuffle=True, curriculum_steps=40)]
    first_rows = [dataset.rows[dataset.packs[index].row_indices[0]] for index in order[:60]]
    assert max(row.context.count(".") for row in first_rows) <= 3
    assert not any(
        " can be reached from " + row.question.split()[4] in row.context for row in first_rows if row.answer == "True"
    )
    assert order[400:] == [index for index, _ in SameContextSampler(dataset, 10, 0, True, curriculum_steps=0)][400:]


@pytest.mark.parametrize("primer", ["places", "families"])
def test_primer_adds_hinted_rows_without_new_labels(primer):
    rows = [{**row, "answer": "sister" if row["answer"] == "True" else "no"} for row in ROWS]
    args = create_quick_arguments("out", primer=primer, primer_contexts=60, validation_share=0, max_steps=1)
    trainer = ReLITTrainer(create_tiny_model("links"), args, train_dataset=rows)
    trainer.train()
    primer_trees = trainer.train_dataset.trees[len(rows) :]
    assert len(primer_trees) == 60 and all((tree.words["hint"] >= 0).any() for tree in primer_trees)
    assert any((tree.targets >= 0).any() for tree in primer_trees) == (primer == "families")
    assert trainer.model.config.answer_labels == ["no", "sister"]


@pytest.mark.parametrize("pair", [("左", "学"), ("19", "91")])
def test_words_with_shared_tokens_have_distinct_states(pair):
    model = create_model_for_rows(ROWS, "links", hide_rare_words=False)
    first, second = predict_probabilities(
        model, [{"context": f"Bob is {word}.", "question": "Bob?"} for word in pair], thinking_steps=4
    ).log()
    assert not torch.allclose(first, second, atol=1e-5)


def test_backbone_runs_once_per_shared_context():
    rows = [*ROWS[:4], {**ROWS[0], "question": "So?"}]
    model, tokens = create_model_for_rows(rows, "links", taps=[0, 2]), []
    unbatched = torch.cat([predict_probabilities(model, [row]) for row in rows])
    model.backbone.model.layers[0].register_forward_pre_hook(lambda _, inputs: tokens.append(len(inputs[0])))
    assert_close(predict_probabilities(model, rows), unbatched)
    assert tokens[-1] == len({row["context"] for row in rows}) < len(rows)
