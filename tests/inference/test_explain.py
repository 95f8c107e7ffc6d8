"""Evidence, calibrated probabilities and the rollback of further training, with any adapter."""

from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from relit_hf import ReLITForCausalLM, ReLITTrainer, calibrate_halting, evaluate_model, explain, predict
from relit_hf.cli.main import main
from relit_hf.inference.evidence import find_evidence
from relit_hf.rows import RowError
from tests.tiny import create_quick_arguments, make_lookup_rows

NUMBERS = st.integers(0, 29)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.frozensets(NUMBERS, min_size=1, max_size=6), min_size=1, max_size=3))
def test_evidence_is_exactly_one_of_several_proofs(proofs):
    sentences = [f"Fact number {number} holds." for number in range(30)]
    proofs = [{sentences[number] for number in proof} for proof in proofs]

    def answer_contexts(contexts):
        return [
            "Yes" if any(all(sentence in text for sentence in proof) for proof in proofs) else "No" for text in contexts
        ]

    result = find_evidence("So?", " ".join(sentences), "Yes", answer_contexts)
    assert (
        len(result) == len(set(result)) and set(result) in proofs and not any(proof < set(result) for proof in proofs)
    )


def test_evidence_follows_chain_unless_order_changes_answer():
    chain = ["Ash leads to\nBirch.", "Birch leads to Cedar.", "Cedar leads to Elm.", "Elm leads to Fir."]
    shuffled = [chain[2], chain[0], chain[3], chain[1]]
    question, context = "Does Ash reach Fir?", " ".join([*shuffled, "Oak leads to Yew."])
    assert (
        find_evidence(question, context, "Yes", lambda texts: ["Yes" * all(map(text.count, chain)) for text in texts])
        == chain
    )
    in_order = find_evidence(
        question, context, "Yes", lambda texts: ["Yes" * ("\n\n".join(shuffled) in text) for text in texts]
    )
    assert in_order == shuffled


def test_evidence_search_cost_is_linear_in_proof_length():
    costs = []
    for count in (100, 400):
        sentences, evaluated = [f"Fact number {number} holds." for number in range(count)], []

        def answer_contexts(contexts, count=count, evaluated=evaluated):
            evaluated.extend(text.count("holds") for text in contexts)
            return ["Yes" if text.count("holds") == count else "No" for text in contexts]

        assert set(find_evidence("So?", " ".join(sentences), "Yes", answer_contexts)) == set(sentences)
        costs.append(sum(evaluated))
    assert costs[0] <= 2000 + 17 * 100 and costs[1] <= 2000 + 17 * 400


def test_explain_returns_evidence_of_trained_adapter(adapter_directory, capsys):
    model, context = ReLITForCausalLM.from_pretrained(adapter_directory), "Cat Dan. Bob is red. Ann Ann."
    result = explain(model, "Bob is red", context)
    assert (result.text, result.evidence, result.reason) == ("True", ["Bob is red."], None)
    assert main(["ask", str(adapter_directory), "Bob is red", "--context", context, "--explain"]) == 0
    assert capsys.readouterr().out == "True\nevidence:\n  Bob is red.\n"
    with pytest.raises(RowError, match="no context"):
        explain(model, "Bob is red", "")


def test_ask_rejects_context_file_that_is_not_utf_8(adapter_directory, capsys):
    Path("book.txt").write_bytes("Zo\xeb is red.".encode("latin-1"))
    assert main(["ask", str(adapter_directory), "Bob is red", "--context-file", "book.txt"]) == 1
    assert "book.txt is not text in UTF-8" in capsys.readouterr().err


def test_probabilities_match_the_accuracy_on_noisy_validation_rows(adapter_directory):
    model, rows = ReLITForCausalLM.from_pretrained(adapter_directory), make_lookup_rows(100, seed=3)
    for row in rows[::5]:
        row["answer"] = str(row["answer"] == "False")
    before = predict(model, rows)
    calibrate_halting(model, rows)
    model.save_pretrained("calibrated")
    after = predict(ReLITForCausalLM.from_pretrained("calibrated"), rows)
    confidence = [
        sum(max(prediction.probabilities.values()) for prediction in result) / len(rows) for result in (before, after)
    ]
    assert confidence[0] > 0.95 and confidence[1] == pytest.approx(model.config.evaluation["accuracy"], abs=0.04)


def test_trainer_restores_weights_after_regression(adapter_directory, tmp_path, caplog):
    model, validation = ReLITForCausalLM.from_pretrained(adapter_directory), make_lookup_rows(30, seed=3)
    before, weights = evaluate_model(model, validation)["accuracy"], model.adapter.readout.weight.clone()
    mislabeled_rows = make_lookup_rows(5, answers=("False", "True"))
    ReLITTrainer(
        model, create_quick_arguments(tmp_path, max_steps=40), train_dataset=mislabeled_rows, eval_dataset=validation
    ).train()
    assert torch.equal(model.adapter.readout.weight, weights) and "keeps its earlier weights" in caplog.text
    assert model.config.evaluation["accuracy"] == evaluate_model(model, validation)["accuracy"] == before


def test_trainer_uses_mixed_precision_in_second_run(adapter_directory, tmp_path):
    model, dtypes = ReLITForCausalLM.from_pretrained(adapter_directory), []
    model.adapter.readout.register_forward_hook(lambda *call: dtypes.append(call[2].dtype))
    for _ in range(2):
        arguments = create_quick_arguments(tmp_path, max_steps=1, bf16=True, validation_share=0)
        ReLITTrainer(model, arguments, train_dataset=make_lookup_rows(5)).train()
    assert set(dtypes) == {torch.bfloat16}
