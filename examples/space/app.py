"""A Gradio app for the pretrained adapter: it answers a question about rules, with evidence and a thinking trace."""

import html

import gradio as gr
from transformers import AutoModel

from relit_hf import READY_ADAPTER, explain, trace

MAX_INPUT_LENGTH = 20_000  # characters
INTRODUCTION = """# ReLIT
Write facts and rules in plain English, and ask a yes-no question.

- **True** or **False**: the statement, or its negation, follows from the text.
- **Unknown**: the rules do not decide. What is not stated is not false, and synonyms do not match.
- **Unsure**: a relevant sentence could not be read, or the text is contradictory. Rephrase the quoted sentence.
"""
AUDIT_RULES = """Audit rules
- Interns cannot approve invoices.
- Managers who have signed the code can approve invoices.
- Anyone who can approve invoices must attend the audit.

Noor is a manager. She has signed the code. Felix is an intern."""
EXAMPLES = {
    "True: two rules": [AUDIT_RULES, "Must Noor attend the audit?"],
    "True: a unit conversion": [
        "Staff who have worked for at least two years get a bonus. Ana is staff. Ana has worked for 36 months.",
        "Does Ana get a bonus?",
    ],
    "False: a prohibition": [AUDIT_RULES, "Can Felix approve invoices?"],
    "Unknown: not stated": [AUDIT_RULES, "Has Felix signed the code?"],
    "Unsure: an exception": [
        "Members can borrow books. This does not apply to members with overdue fines. Ana is a member.",
        "Can Ana borrow books?",
    ],
}

model = AutoModel.from_pretrained(READY_ADAPTER)


def answer_question(rules: str, question: str) -> tuple[dict[str, float], str, str]:
    """The label probabilities, the evidence and the trace. User text is escaped before it is inserted into HTML."""
    if not rules.strip() or not question.strip():
        raise gr.Error("Write some rules and a question.", print_exception=False)
    if len(rules) + len(question) > MAX_INPUT_LENGTH:
        raise gr.Error(f"This page takes at most {MAX_INPUT_LENGTH:,} characters.", print_exception=False)
    prediction, word_trace = explain(model, question, rules), trace(model, question, rules).words
    items = "".join(f"<li>{html.escape(sentence)}</li>" for sentence in prediction.evidence)
    reason = f"<p>{html.escape(prediction.reason)}</p>" if prediction.reason else ""
    evidence = f"<ol>{items}</ol>" if items else "<p>No sentence is relevant.</p>"
    thinking = f"<h3>Thinking, by step</h3>{word_trace.html()}" if word_trace else ""
    return prediction.probabilities, f"<h3>Evidence</h3>{reason}{evidence}", thinking


with gr.Blocks(title="ReLIT", analytics_enabled=False) as demo:
    gr.Markdown(INTRODUCTION)
    with gr.Row():
        with gr.Column():
            rules_box = gr.Textbox(AUDIT_RULES, label="Facts and rules", lines=8)
            question_box = gr.Textbox("Must Noor attend the audit?", label="Question")
            button = gr.Button("Ask", variant="primary")
        with gr.Column():
            answer_label, evidence_box = gr.Label(label="Answer", elem_id="answer"), gr.HTML(elem_id="evidence")
    inputs, outputs = [rules_box, question_box], [answer_label, evidence_box, gr.HTML(elem_id="thinking")]
    gr.Examples(
        list(EXAMPLES.values()),
        inputs,
        outputs,
        answer_question,
        cache_examples=False,
        run_on_click=True,
        example_labels=list(EXAMPLES),
    )
    gr.on([button.click, question_box.submit], answer_question, inputs, outputs)

if __name__ == "__main__":
    demo.launch()
