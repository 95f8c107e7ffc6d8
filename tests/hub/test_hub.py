"""Sharing, through the real client and a stand-in Hub."""

import json
import time
from pathlib import Path

import pytest
from huggingface_hub import ModelCard, constants, create_repo, hf_hub_download, snapshot_download
from huggingface_hub.errors import HfHubHTTPError
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    pipeline,
)

from relit_hf import ReLITTrainer, answer, get_relit_model, pack_dataset
from relit_hf.backbone.loading import pin_backbone_commits
from tests.stand_in_hub import READ_ONLY_TOKEN, TOKEN
from tests.tiny import (
    assert_close,
    create_quick_arguments,
    create_tiny_backbone,
    create_tiny_config,
    make_lookup_rows,
    make_random_ids,
    randomize_readout,
)

INPUT_IDS = make_random_ids(1, 8)


def create_model(backbone="org/tiny", preset="general", **options):
    return randomize_readout(get_relit_model(backbone, create_tiny_config(preset), **options))


def assert_no_private_data(files, tmp_path):
    content = b"".join(files.values())
    for secret in (TOKEN, str(tmp_path.parent), "Ann is", "model.backbone"):
        assert secret.encode() not in content
    assert not any(name.endswith((".bin", ".pt")) for name in files)


def test_pushed_adapter_gives_same_answers_after_download(hub, tmp_path):
    model, rows = create_model(preset="deduction", token=TOKEN), make_lookup_rows(30)
    arguments = create_quick_arguments(
        "out", push_to_hub=True, hub_model_id="me/logic", hub_token=TOKEN, save_strategy="steps", save_steps=2
    )
    trainer = ReLITTrainer(model, arguments, train_dataset=rows)
    trainer.train()
    trainer.push_to_hub()
    files = hub.repositories["me/logic"].files()
    assert_no_private_data(files, tmp_path)
    assert json.loads(files["config.json"])["backbone_revision"] == hub.repositories["org/tiny"].branches["main"]
    card = ModelCard(files["README.md"].decode())
    assert card.data.base_model == "org/tiny"
    assert card.data.eval_results[0].metric_value == pytest.approx(model.config.evaluation["accuracy"], abs=1e-4)

    expected = answer(model, rows)
    assert answer(AutoModel.from_pretrained("me/logic"), rows) == expected
    prompt = model.format_prompt(rows[0]["question"], rows[0]["context"])
    assert pipeline("text-generation", "me/logic")(prompt)[0]["generated_text"] == f"{prompt} {expected[0]}"


@pytest.mark.parametrize("is_preloaded", [False, True])
def test_adapter_stays_pinned_to_backbone_commit(hub, tmp_path, is_preloaded):
    first_commit = hub.repositories["org/tiny"].branches["main"]
    create_tiny_backbone(seed=5).save_pretrained("newer")
    hub.publish("org/tiny", tmp_path / "newer")
    AutoModelForCausalLM.from_pretrained("org/tiny")
    model = (
        create_model(AutoModelForCausalLM.from_pretrained("org/tiny", revision=first_commit))
        if is_preloaded
        else create_model(revision=first_commit)
    )
    model.push_to_hub("me/pinned")
    assert model.config.backbone_revision == first_commit
    assert_close(AutoModel.from_pretrained("me/pinned")(INPUT_IDS).logits, model(INPUT_IDS).logits)


def test_private_repository_and_branch_need_token_and_revision(hub, backbone_directory, monkeypatch):
    hub.publish("org/secret", backbone_directory, private=True)
    monkeypatch.setenv("HF_TOKEN", "hf_someoneElse")
    with pytest.raises(OSError, match="Cannot find the backbone 'org/secret'"):
        create_model("org/secret")
    model = create_model("org/secret", token=TOKEN)
    model.push_to_hub("me/secret", private=True, token=TOKEN, revision="trial")
    assert hub.repositories["me/secret"].private and not hub.repositories["me/secret"].files()
    loaded = AutoModel.from_pretrained("me/secret", token=TOKEN, revision="trial")
    assert_close(loaded(INPUT_IDS).logits, model(INPUT_IDS).logits)


def test_cached_adapter_loads_offline(hub, monkeypatch):
    create_model().push_to_hub("me/logic")
    expected = AutoModel.from_pretrained("me/logic")(INPUT_IDS).logits
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    request_count = len(hub.request_paths)
    assert_close(AutoModel.from_pretrained("me/logic")(INPUT_IDS).logits, expected)
    assert len(hub.request_paths) == request_count


def test_push_requires_hub_copy_of_local_backbone(hub, backbone_directory, tmp_path):
    model = create_model(backbone_directory)
    with pytest.raises(ValueError, match="name_backbone"):
        model.push_to_hub("me/local")
    assert "me/local" not in hub.repositories
    create_tiny_backbone(seed=5).save_pretrained("other")
    hub.publish("org/other", tmp_path / "other")
    with pytest.raises(ValueError, match="not the backbone"):
        model.name_backbone("org/other")
    model.name_backbone("org/tiny")
    model.push_to_hub("me/local")
    assert_no_private_data(hub.repositories["me/local"].files(), tmp_path)
    assert_close(AutoModel.from_pretrained("me/local")(INPUT_IDS).logits, model(INPUT_IDS).logits)


def test_push_preserves_backbone_repository_and_user_card(hub):
    model = create_model()
    with pytest.raises(FileExistsError, match="holds a llama model"):
        model.push_to_hub("org/tiny")
    model.push_to_hub("me/logic")
    repository = hub.repositories["me/logic"]
    repository.create_commit("main", {**repository.files(), "README.md": b"My own words."})
    model.push_to_hub("me/logic")
    assert repository.files()["README.md"] == b"My own words."


def create_stock_trainer(model, tmp_path):
    push_options = {"push_to_hub": True, "hub_model_id": "me/stock", "hub_token": TOKEN}
    arguments = TrainingArguments(str(tmp_path / "out"), max_steps=2, save_steps=1, use_cpu=True, **push_options)
    return Trainer(model, arguments, train_dataset=[{"input_ids": INPUT_IDS[0], "labels": INPUT_IDS[0]}] * 4)


def test_stock_trainer_pushes_loadable_adapter_without_private_data(hub, tmp_path):
    model = create_model()
    trainer = create_stock_trainer(model, tmp_path)
    trainer.train()
    trainer.push_to_hub()
    for files in hub.repositories["me/stock"].commits.values():
        assert_no_private_data(files, tmp_path)
    assert_close(AutoModel.from_pretrained("me/stock")(INPUT_IDS).logits, model.eval()(INPUT_IDS).logits)


def test_stock_trainer_push_omits_local_backbone_path(hub, backbone_directory, tmp_path):
    create_stock_trainer(create_model(backbone_directory), tmp_path).train()
    assert_no_private_data(hub.repositories["me/stock"].files(), tmp_path)
    with pytest.raises(ValueError, match="names no backbone"):
        AutoModel.from_pretrained("me/stock")


def get_card(hub, repo_id="me/logic"):
    return ModelCard(hub.repositories[repo_id].files()["README.md"].decode())


def edit_card(hub, transform):
    repository = hub.repositories["me/logic"]
    repository.create_commit(
        "main", {**repository.files(), "README.md": transform(repository.files().get("README.md", b""))}
    )


def test_push_preserves_user_metadata_and_text(hub):
    create_repo("me/logic")
    edit_card(hub, lambda _: b"---\nlicense: mit\ntags:\n- mine\n---\n")
    model = create_model()
    model.push_to_hub("me/logic")
    edit_card(hub, lambda card: card + b"\n## My notes\n")
    model.config.thinking_steps = 7
    model.push_to_hub("me/logic")
    card = get_card(hub)
    assert (card.data.license, card.data.tags, card.data.base_model) == ("mit", ["mine", "relit"], "org/tiny")
    assert (
        "`thinking_steps` | 7 |" in card.text and card.text.count("## Use") == 1 and card.text.endswith("## My notes\n")
    )


def test_push_deletes_previous_lora_and_no_user_file(hub):
    lora = LoraConfig(r=2, target_modules=["q_proj"])
    create_model(get_peft_model(AutoModelForCausalLM.from_pretrained("org/tiny"), lora)).push_to_hub("me/logic")
    repository = hub.repositories["me/logic"]
    assert "lora/adapter_config.json" in repository.files()
    repository.create_commit("main", {**repository.files(), "lora/notes.txt": b"Mine."})
    create_model().push_to_hub("me/logic")
    assert [name for name in repository.files() if name.startswith("lora")] == ["lora/notes.txt"]
    assert "tokenizer.json" in repository.files()
    repository.create_commit("main", {**repository.files(), "lora/adapter_config.json": b"Mine."})
    create_model().push_to_hub("me/logic")
    assert repository.files()["lora/adapter_config.json"] == b"Mine."


def test_trainer_pushes_calibrated_adapter_with_card_fields(hub):
    model, args = (
        create_model(preset="deduction"),
        create_quick_arguments("out", push_to_hub=True, hub_model_id="me/logic"),
    )
    trainer = ReLITTrainer(model, args, train_dataset=make_lookup_rows(30))
    trainer.train()
    assert AutoModel.from_pretrained("me/logic").config.evaluation == model.config.evaluation is not None
    fields = {"license": "mit", "tags": "logic", "language": "en", "dataset_tags": ["me/rows"], "dataset": "My rows"}
    assert trainer.push_to_hub("Done", blocking=False, **fields).result().commit_message == "Done"
    for data in (get_card(hub).data, ModelCard.load("out/README.md").data):
        assert (data.license, data.language, data.datasets) == ("mit", "en", ["me/rows"]) and "logic" in data.tags
        assert {(result.dataset_name, result.dataset_type) for result in data.eval_results} == {("My rows", "me/rows")}


@pytest.mark.parametrize("with_lora", [False, True])
def test_stock_trainer_intermediate_push_is_loadable(hub, tmp_path, with_lora):
    backbone = AutoModelForCausalLM.from_pretrained("org/tiny")
    model = create_model(
        get_peft_model(backbone, LoraConfig(r=2, target_modules=["q_proj"])) if with_lora else backbone
    )
    trainer = create_stock_trainer(model, tmp_path)
    trainer.args.hub_always_push, trainer.args.learning_rate = True, 0.05
    trainer.train()
    assert {"relit_entry.py", "tokenizer.json"} <= hub.repositories["me/stock"].files().keys()
    assert_close(AutoModel.from_pretrained("me/stock")(INPUT_IDS).logits, model.eval()(INPUT_IDS).logits)


def test_push_warns_of_published_labels_and_card_omits_them(hub, caplog):
    model = create_model()
    pack_dataset(model, make_lookup_rows(4, answers=("ann@example.com", "bob@example.com")))
    assert "ann@example.com" in caplog.text and "config.json" in caplog.text
    model.push_to_hub("me/logic")
    assert "example.com" not in str(get_card(hub)) and "holds its 2 labels" in caplog.text


def test_loaded_backbone_is_not_pinned_to_commit_with_other_weights(hub, tmp_path):
    AutoModelForCausalLM.from_pretrained("org/tiny")
    create_tiny_backbone(seed=5).save_pretrained("newer")
    hub.publish("org/tiny", tmp_path / "newer")
    model = create_model(AutoModelForCausalLM.from_pretrained("org/tiny", cache_dir="elsewhere"))
    assert (model.config.backbone_name, model.config.backbone_revision) == ("org/tiny", None)
    model.save_pretrained("saved")
    assert_close(AutoModel.from_pretrained("saved")(INPUT_IDS).logits, model(INPUT_IDS).logits)


def test_offline_load_error_names_uncached_backbone(hub):
    create_model().save_pretrained("saved")
    with pytest.raises(OSError, match="Cannot load the backbone org/tiny"):
        AutoModel.from_pretrained("saved", cache_dir="empty", local_files_only=True)


@pytest.fixture
def no_retry_delay(monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: None)


@pytest.mark.parametrize(
    ("repo_id", "filename", "status"),
    [
        ("me/logic", "tokenizer_config.json", 503),
        ("me/logic", "tokenizer_config.json", 429),
        ("me/logic", "tokenizer.json", 503),
        ("me/logic", "chat_template.jinja", 503),
        ("me/logic", "model.safetensors", 503),
        ("org/tiny", "generation_config.json", 429),
        ("org/tiny", "model.safetensors", 503),
    ],
)
def test_loading_raises_hub_error_instead_of_skipping_file(hub, no_retry_delay, repo_id, filename, status):
    model = create_model()
    model.push_to_hub("me/logic")
    hub.error_statuses[f"{hub.repositories[repo_id].branches['main']}/{filename}"] = status
    with pytest.raises(OSError, match=f"Cannot download {filename} from {repo_id}.*{status}"):
        AutoModel.from_pretrained("me/logic", cache_dir="empty")
    with pytest.raises(OSError):
        AutoModel.from_pretrained("me/logic", cache_dir="empty", local_files_only=True)
    hub.error_statuses.clear()
    assert_close(AutoModel.from_pretrained("me/logic", cache_dir="empty")(INPUT_IDS).logits, model(INPUT_IDS).logits)


def test_wrapping_raises_hub_error_for_backbone_chat_template(hub, no_retry_delay):
    hub.error_statuses["chat_template.jinja"] = 503
    with pytest.raises(OSError, match=r"Cannot download chat_template\.jinja from org/tiny"):
        create_model()


@pytest.mark.parametrize(("status", "is_snapshot"), [(429, False), (503, False), (429, True)])
def test_cached_backbone_loads_during_hub_outage(hub, no_retry_delay, status, is_snapshot):
    if is_snapshot:
        snapshot_download("org/tiny")
    else:
        AutoModelForCausalLM.from_pretrained("org/tiny")
        AutoTokenizer.from_pretrained("org/tiny")
    hub.error_statuses["/"] = status
    model = create_model()
    assert model.config.backbone_revision == hub.repositories["org/tiny"].branches["main"]
    assert model.tokenizer.chat_template is not None


def test_plain_404_from_mirror_means_missing_file(hub, no_retry_delay):
    hub.error_statuses["added_tokens.json"] = 404
    create_model().save_pretrained("saved")
    hub.error_statuses = {"/": 503}
    assert create_model().tokenizer.chat_template is not None


def test_backbone_is_resolved_once_and_cached_files_need_no_request(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)  # httpx2 2.19 overflows on this
    for is_cached in (False, True):
        hub.request_paths.clear()
        with pin_backbone_commits():
            create_model()
            create_model().save_pretrained("saved")
        AutoModel.from_pretrained("saved")
        file_requests = [path for path in hub.request_paths if "/resolve/" in path]
        assert [path for path in hub.request_paths if path not in file_requests] == ["/api/models/org/tiny"]
        assert bool(file_requests) is not is_cached
        assert all(file_requests.count(path) <= 2 for path in file_requests)  # one HEAD and one GET


def test_failed_push_does_not_end_training(hub, no_retry_delay, caplog):
    options = {"push_to_hub": True, "hub_model_id": "me/logic", "save_strategy": "steps", "save_steps": 2}
    trainer = ReLITTrainer(create_model(), create_quick_arguments("out", **options), train_dataset=make_lookup_rows(12))
    hub.error_statuses["me/logic"] = 503
    trainer.train()
    trainer.save_model()
    assert trainer.state.global_step == 4 and Path("out/model.safetensors").is_file()
    assert caplog.text.count("The push to the Hub failed") == 3  # step 2, the end of training, save_model
    with pytest.raises(HfHubHTTPError, match="503"):
        trainer.push_to_hub()


def test_pull_request_against_branch_needs_no_write_access(hub):
    model = create_model()
    model.push_to_hub("me/logic", revision="trial")
    repository = hub.repositories["me/logic"]
    branch_commit, model.config.thinking_steps = repository.branches["trial"], 7
    with pytest.raises(HfHubHTTPError, match="403"):
        model.push_to_hub("me/logic", revision="trial", token=READ_ONLY_TOKEN)
    model.push_to_hub("me/logic", revision="trial", token=READ_ONLY_TOKEN, create_pr=True)
    assert repository.branches["trial"] == branch_commit
    assert json.loads(repository.files("refs/pr/1")["config.json"])["thinking_steps"] == 7


def test_trainer_starts_during_hub_outage_but_not_without_access(hub, no_retry_delay):
    model, rows = create_model(), make_lookup_rows(4)
    args = create_quick_arguments("out", push_to_hub=True, hub_model_id="me/logic")
    hub.error_statuses["repos/create"] = 401
    with pytest.raises(HfHubHTTPError, match="401"):
        ReLITTrainer(model, args, train_dataset=rows)
    hub.error_statuses["repos/create"] = 503
    trainer = ReLITTrainer(model, args, train_dataset=rows)
    hub.error_statuses.clear()
    trainer.save_model()
    assert "model.safetensors" in hub.repositories["me/logic"].files()


def test_partly_cached_tokenizer_raises_hub_error_for_existing_file(hub, no_retry_delay):
    hf_hub_download("org/tiny", "tokenizer.json")
    hub.error_statuses["chat_template.jinja"] = 503
    with pytest.raises(OSError, match=r"Cannot download chat_template\.jinja from org/tiny"):
        create_model()


@pytest.mark.parametrize("filename", ["merges.txt", "vocab.json"])
def test_tokenizer_without_tokenizer_json_raises_hub_error(hub, no_retry_delay, filename):
    files = hub.repositories["org/tiny"].files()
    files |= {"vocab.json": files.pop("tokenizer.json"), "merges.txt": b"#version: 0.2"}
    hub.error_statuses[filename] = 503
    with pytest.raises(OSError, match=f"Cannot download {filename} from org/tiny"):
        create_model()
