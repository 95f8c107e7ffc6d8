import gc
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

# Only the pretrained adapter's test uses the network. The Hub tests start a server on loopback.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["USE_HUB_KERNELS"] = "0"
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
gc.set_threshold(100_000)  # imports and ONNX exports create millions of objects, and few cycles


@pytest.fixture(scope="module", autouse=True)
def frozen_garbage_collector():
    """Every training run collects garbage, which is slow if it has to traverse the imported libraries."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def isolated_feature_cache(tmp_path_factory):
    from huggingface_hub import constants

    directory = str(tmp_path_factory.mktemp("assets"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_ASSETS_CACHE", directory)
        patch.setattr(constants, "HF_ASSETS_CACHE", directory)
        patch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", directory, raising=False)
        yield


@pytest.fixture(autouse=True)
def isolated_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def skipped_loss_plot(monkeypatch):
    """Drawing it takes longer than most tests' training. `adapter_directory` is set up before this, and has one."""
    if "relit_hf.training.trainer" in sys.modules:
        monkeypatch.setattr("relit_hf.inference.figures.plot_loss", lambda _: SimpleNamespace(savefig=Path.touch))


@pytest.fixture(scope="session")
def backbone_directory(tmp_path_factory):
    """A tiny random Llama with its tokenizer, on disk."""
    from tests.tiny import create_tiny_backbone, create_tiny_tokenizer

    directory = tmp_path_factory.mktemp("backbone")
    create_tiny_backbone().save_pretrained(directory)
    create_tiny_tokenizer().save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def adapter_directory(tmp_path_factory, backbone_directory):
    """A saved `deduction` adapter that was trained on `make_lookup_rows`."""
    from relit_hf import ReLITTrainer, get_relit_model
    from tests.tiny import create_quick_arguments, create_tiny_config, make_lookup_rows, set_torch_seed

    directory = tmp_path_factory.mktemp("adapter")
    set_torch_seed()
    model = get_relit_model(backbone_directory, create_tiny_config("deduction"))
    trainer = ReLITTrainer(model, create_quick_arguments(directory, max_steps=300), train_dataset=make_lookup_rows(200))
    trainer.train()
    trainer.save_model()
    return directory


@pytest.fixture
def hub(monkeypatch, tmp_path, backbone_directory):
    """A stand-in Hub that holds the tiny backbone as `org/tiny`. The client and new processes are pointed at it."""
    from huggingface_hub import constants, hf_api

    from tests.stand_in_hub import TOKEN, Hub

    server = Hub()
    server.publish("org/tiny", backbone_directory)
    cache_directory = str(tmp_path / "hub-cache")
    environment = {"HF_ENDPOINT": server.url, "HF_TOKEN": TOKEN, "HF_HUB_CACHE": cache_directory, "HF_HUB_OFFLINE": "0"}
    for name, value in {**environment, "HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}.items():
        monkeypatch.setenv(name, value)
    # The client read the environment variables at import time.
    url_template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    client_settings = {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url_template,
        "HF_HUB_CACHE": cache_directory,
    }
    for name, value in {**client_settings, "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True}.items():
        monkeypatch.setattr(constants, name, value)
    from transformers.utils.hub import hf_api as get_transformers_client

    for client in (hf_api.api, get_transformers_client()):
        monkeypatch.setattr(client, "endpoint", server.url)
    yield server
    server.shutdown()
    server.server_close()
