"""The examples and the README's script, at tiny size, and the links in the docs."""

import re
import runpy
import sys
from pathlib import Path

import pytest
from transformers import AutoModel

from tests.tiny import assert_close, create_tiny_backbone, create_tiny_tokenizer

ROOT = Path(__file__).parents[1]
LABEL = "(True|False|Unknown)"


@pytest.fixture
def long_context_backbone(hub, tmp_path):
    for component in (create_tiny_backbone(max_position_embeddings=1024), create_tiny_tokenizer()):
        component.save_pretrained("backbone")
    for repo_id in ("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"):
        hub.publish(repo_id, tmp_path / "backbone")


@pytest.mark.filterwarnings("ignore:.*reached their limit")
@pytest.mark.parametrize(
    ("command", "output_pattern"),
    [
        ("stock_trainer.py", r"Validation accuracy: \d"),
        ("stock_trainer.py --packed", r"Validation accuracy: \d"),
        ("long_answers.py", r"leading answers\n +1 "),
        ("joint_lora.py", rf"\n{LABEL}\n$"),
        ("share.py me/logic", rf"Bob is kind\. = {LABEL}\n$"),
    ],
)
def test_example_runs(command, output_pattern, long_context_backbone, monkeypatch, capsys):
    script, *arguments = command.split()
    monkeypatch.setattr(sys, "argv", [script, *arguments, "--steps", "2"])
    runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
    assert re.search(output_pattern, capsys.readouterr().out)


def test_readme_example_pushes_and_reloads_adapter(long_context_backbone, hub, capsys):
    script = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)[1]
    assert "745_000" in script
    exec(script.replace("745_000", "721_000"), namespace := {})
    assert "09 March 2031" in capsys.readouterr().out
    inputs, reloaded = namespace["inputs"], AutoModel.from_pretrained("your-name/dates")
    assert_close(reloaded(**inputs).logits, namespace["model"].eval()(**inputs).logits)


@pytest.mark.filterwarnings("ignore:.*reached their limit")
def test_chat_guide_runs(long_context_backbone):
    pytest.importorskip("trl")
    page = (ROOT / "docs/chat.md").read_text(encoding="utf-8")
    script = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    script = re.sub(r"max_steps=\d+", "max_steps=1", script)
    exec(script.replace("answer(model, ", "answer(model, max_new_tokens=2, questions="), namespace := {})
    assert namespace["model"].config.prompt_template == "chat" and Path("dpo-adapter/checkpoint-1").is_dir()


def read_prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_relative_links_resolve_to_files_and_headings():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("model_cards/**/*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!\w+:)([^)]+)\)", read_prose(page))]
    broken_links = []
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(f"{page.relative_to(ROOT)}: {link}")
    assert links and not broken_links
