"""The pretrained adapter on its real backbone, which is downloaded once. No other tests read from the Hub."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from transformers import AutoModel, pipeline

from relit_hf import READY_ADAPTER, ReLITTrainer, answer, evaluate_model, explain, get_relit_model, predict
from relit_hf.autotrain.pretrained_start import Fit, assess_pretrained_adapter
from relit_hf.autotrain.recipes import Recipe
from relit_hf.cli.main import main
from relit_hf.problems import generate_chains, generate_problems
from relit_hf.rows import to_rows
from tests.tiny import create_quick_arguments

from .cases import ANSWERED, ANSWERED_OR_UNSURE, VERIFIED
from .metamorphic import generate_variants

RULES = [
    "Anyone who can approve invoices must attend the audit.",
    "Interns cannot approve invoices.",
    "Managers who have signed the code can approve invoices.",
    "Noor has signed the code.",
    "Felix is an intern.",
    "Noor is a manager.",
]
CONTEXT = " ".join(RULES)
HEDGED = "Most interns probably attend the audit, though nobody has ever checked."


@pytest.fixture(scope="module")
def model():
    config = json.loads(Path(READY_ADAPTER, "config.json").read_text())
    arguments = f"{config['backbone_name']!r}, revision={config['backbone_revision']!r}"
    script = (
        f"import huggingface_hub as h; h.snapshot_download({arguments}, allow_patterns=['*.json', '*.safetensors'])"
    )
    environment = {name: value for name, value in os.environ.items() if name != "HF_HUB_OFFLINE"}
    download = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env=environment, check=False
    )
    if download.returncode:
        pytest.skip(f"the backbone is not cached and cannot be downloaded: {download.stderr.splitlines()[-1]}")
    return AutoModel.from_pretrained(READY_ADAPTER)


def test_adapter_is_small():
    assert Path(READY_ADAPTER, "model.safetensors").stat().st_size < 3.2e6


@pytest.mark.parametrize(
    ("context", "question", "expected"),
    [
        ("All men are mortal. Socrates is a man.", "Is Socrates mortal?", "True"),
        ("Someone is kind if they are red. Bob is red.", "Bob is kind.", "True"),
        ("Someone is kind if they are red. Bob is kind.", "Bob is red.", "Unknown"),
        (CONTEXT, "Must Noor attend the audit?", "True"),
        (CONTEXT, "Felix can't approve invoices.", "True"),
        (CONTEXT, "Can Felix approve invoices?", "False"),
        (CONTEXT, "Has Felix signed the code?", "Unknown"),
        ("Members over 65 get a discount. Ida is a member. She is 71 years old.", "Does Ida get a discount?", "True"),
        ("Members over 65 get a discount. Ida is a member. She is 58 years old.", "Ida gets a discount.", "Unknown"),
        ("If the gate is open, the alarm is active. The gate is open.", "Is the alarm active?", "True"),
    ],
)
def test_adapter_answers_everyday_rules(model, context, question, expected):
    assert answer(model, [question], context) == [expected]


def predict_cases(model, cases):
    return predict(model, [{"context": context, "question": question} for context, question, _ in cases])


def test_adapter_answers_normalized_phrasings(model):
    assert [prediction.text for prediction in predict_cases(model, ANSWERED)] == [case[2] for case in ANSWERED]


def test_adapter_is_correct_or_unsure_on_misleading_phrasings(model):
    for case, prediction in zip(ANSWERED_OR_UNSURE, predict_cases(model, ANSWERED_OR_UNSURE), strict=True):
        assert prediction.text == case[2] or (prediction.text == "Unsure" and '"' in prediction.reason), case


def test_adapter_follows_mutations_or_abstains(model):
    for seed in range(6):
        variants = generate_variants(seed)
        predictions = predict_cases(model, variants.values())
        answers = {mutation: prediction.text for mutation, prediction in zip(variants, predictions, strict=True)}
        assert answers["original"] == answers["uppercase"] == answers["emphasis"] == "True", variants["original"]
        assert all(answers[mutation] in (case[2], "Unsure") for mutation, case in variants.items()), (seed, answers)


def test_adapter_answers_generated_problems_with_wrapped_lines(model):
    rows = generate_problems(10, seed=5)
    result = answer(model, rows)
    assert sum(text == row["answer"] for text, row in zip(result, rows, strict=True)) >= 0.95 * len(rows)
    assert answer(model, [{**row, "context": textwrap.fill(row["context"], 40)} for row in rows]) == result


def test_entry_points_abstain_on_relevant_unread_sentence(model):
    context, question = f"{CONTEXT} {HEDGED}", "Must Felix attend the audit?"
    result, prompt = explain(model, question, context), model.format_prompt(question, context)
    assert (result.text, result.evidence) == ("Unsure", [HEDGED]) and HEDGED in result.reason
    assert sum(result.probabilities.values()) == pytest.approx(1) and result.probabilities["Unsure"] > 0.5
    generator = pipeline("text-generation", model=model, tokenizer=model.tokenizer)
    assert generator(prompt, return_full_text=False)[0]["generated_text"].strip() == "Unsure"
    assert evaluate_model(model, [{"context": context, "question": question, "answer": "Unknown"}])["accuracy"] == 0
    assert answer(model, ["Must Noor attend the audit?"], context) == ["Unsure"]  # it shares terms with the proof
    model.tokenizer.pad_token = model.tokenizer.eos_token
    prompts = [prompt, model.format_prompt("Is Ana a cook?", "Ana is a cook.")]
    inputs = model.tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    answer_ids = model.generate(**inputs)[:, inputs["input_ids"].shape[1] :]
    assert model.tokenizer.batch_decode(answer_ids, skip_special_tokens=True) == [" Unsure", " True"]


def test_choices_exclude_unsure_and_keep_reason(model):
    result = explain(model, "Must Felix attend the audit?", f"{CONTEXT} {HEDGED}", choices=["True", "False"])
    assert result.text in ("True", "False") and HEDGED in result.reason


def test_conflict_abstains_with_both_proofs(model):
    result = explain(model, "Can Noor approve invoices?", f"{CONTEXT} Noor is an intern.")
    assert result.text == "Unsure" and result.reason.startswith("Both") and RULES[1] in result.reason
    assert set(result.evidence) == {*RULES[1:4], RULES[5], "Noor is an intern."}


def test_adapter_without_convergence_answers_only_from_proof(model):
    rows = [{"context": CONTEXT, "question": f"Must {name} attend the audit?"} for name in ("Felix", "Noor")]
    result, proved = predict(model, rows, thinking_steps=2, halt_threshold=0.99)
    assert (proved.text, proved.reason, proved.settled) == ("True", None, False)
    assert result.text == "Unsure" and "did not settle" in result.reason and not result.settled


def test_proof_answers_for_every_entry_point(model):
    assert [prediction.text for prediction in predict_cases(model, VERIFIED)] == [case[2] for case in VERIFIED]
    generator = pipeline("text-generation", model=model, tokenizer=model.tokenizer)
    for context, question, expected in VERIFIED:
        assert explain(model, question, context, choices=["True", "False"]).text == expected
        output = generator(model.format_prompt(question, context), return_full_text=False)
        assert output[0]["generated_text"].strip() == expected


def test_evidence_is_one_ordered_proof(model):
    assert explain(model, "Must Noor attend the audit?", CONTEXT).evidence == [RULES[5], RULES[3], RULES[2], RULES[0]]
    two_proofs = "Cats are pets. Dogs are pets. Rex is a cat. Rex is a dog."
    proofs = [[f"Rex is a {kind}.", f"{kind.title()}s are pets."] for kind in ("cat", "dog")]
    assert explain(model, "Is Rex a pet?", two_proofs).evidence in proofs
    unknown = explain(model, "Must Felix attend the audit?", CONTEXT)
    assert unknown.text == "Unknown" and unknown.evidence[-1] == RULES[0] and RULES[2] in unknown.evidence


def test_commands_default_to_pretrained_adapter(model, capsys):
    Path("book.txt").write_text("Audit rules\r\n" + "".join(f"- {rule}\r\n" for rule in RULES), encoding="utf-8-sig")
    assert main(["ask", "Can Felix approve invoices?", "--context-file", "book.txt", "--explain"]) == 0
    assert capsys.readouterr().out == f"False\nevidence:\n  {RULES[4]}\n  {RULES[1]}\n"
    assert main(["ask", "logic", "--context", CONTEXT, "Is Noor a manager?"]) == 0
    assert capsys.readouterr().out == "True\n"
    Path("rows.jsonl").write_text(json.dumps({"context": CONTEXT, "question": "Is Noor a manager?"}))
    assert main(["predict", "--data", "rows.jsonl", "--explain"]) == 0
    record = json.loads(capsys.readouterr().out)
    assert (record["prediction"], record["reason"], record["evidence"]) == ("True", None, [RULES[5]])


def test_fine_tuning_transfers_answers_to_new_labels(model, tmp_path):
    label_names = {"True": "proved", "False": "refuted", "Unknown": "open"}
    rows = [{**row, "answer": label_names[row["answer"]]} for row in generate_problems(8)]
    tuned = get_relit_model(model.config.backbone_name, start_from="logic", revision=model.config.backbone_revision)
    arguments = create_quick_arguments(tmp_path, max_steps=3, learning_rate=0.5)  # this rate would ruin it
    ReLITTrainer(tuned, arguments, train_dataset=rows[:40], eval_dataset=rows[40:]).train()
    assert tuned.config.answer_labels == sorted(label_names.values()) and not tuned.config.says_unsure
    assert evaluate_model(tuned, rows[40:])["accuracy"] == tuned.config.evaluation["accuracy"] > 0.9


def test_pretrained_start_is_selected_only_for_matching_rows(model):
    rules = to_rows(generate_problems(5))
    assert assess_pretrained_adapter(Recipe(), rules) == Fit.HELPS
    assert assess_pretrained_adapter(Recipe(backbone="other/model"), rules) == Fit.NONE
    assert assess_pretrained_adapter(Recipe(), to_rows(generate_chains(60))) < Fit.HELPS
