"""`relit serve` and `transformers serve`, on loopback."""

import argparse
import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from unittest.mock import Mock

import pytest
import requests
import uvicorn
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

from relit_hf import ReLITForCausalLM, ReLITTrainer, answer, get_relit_model, predict
from relit_hf.cli.serve import load_models, parse_adapter_paths
from relit_hf.rows import Row
from relit_hf.serving.app import MAX_BODY_BYTES, create_app
from relit_hf.serving.batcher import Batcher, InferenceError, QueueFullError
from tests.tiny import (
    create_quick_arguments,
    create_tiny_backbone,
    create_tiny_config,
    make_lookup_rows,
    randomize_readout,
)

ROWS = [
    {"id": index, "context": row["context"], "question": row["question"]}
    for index, row in enumerate(make_lookup_rows(5))
]


@pytest.fixture(scope="module")
def model(adapter_directory):
    return ReLITForCausalLM.from_pretrained(adapter_directory)


def test_predict_endpoint_matches_predict(model):
    client = TestClient(create_app(model))
    records = client.post("/predict", json={"rows": ROWS, "explain": True}).json()["predictions"]
    for index, (record, expected) in enumerate(zip(records, predict(model, ROWS, explain=True), strict=True)):
        assert (record["id"], record["prediction"], record["evidence"]) == (index, expected.text, expected.evidence)
        assert record["probabilities"] == pytest.approx(expected.probabilities, abs=1e-5)
    assert client.get("/health").json() == {"status": "ok"}
    assert "top_k" in json.dumps(client.get("/openapi.json").json()["paths"]["/predict"]["post"]["requestBody"])


def test_invalid_rows_are_marked_and_other_rows_answered(model):
    text_row = {"context": ROWS[1]["context"], "text": ROWS[1]["question"]}
    rows = [ROWS[0], {}, {**ROWS[2], "context": "Bob is red. " * 200}, {"claim": "So?", "id": 3}, 7, text_row]
    records = TestClient(create_app(model)).post("/predict", json={"rows": rows}).json()["predictions"]
    assert [record["prediction"] for record in records] == ["True", None, None, None, None, "False"]
    causes = ["Row 2: the question is empty", "Row 3 has", "Row 4: No column holds", "Row 5: expected an object"]
    assert all(record["error"].startswith(cause) for record, cause in zip(records[1:5], causes, strict=True))
    assert [record["id"] for record in records[2:4]] == [2, 3]


@pytest.mark.parametrize(("top_k", "expected"), [(1, ["True"]), (5, ["True", "False"])])
def test_top_k_returns_highest_probabilities_in_order(model, top_k, expected):
    response = TestClient(create_app(model)).post("/predict", json={"rows": ROWS[:1], "top_k": top_k})
    probabilities = response.json()["predictions"][0]["probabilities"]
    assert list(probabilities) == expected
    assert probabilities["True"] == predict(model, ROWS[:1])[0].probabilities["True"]


@pytest.mark.filterwarnings("ignore:.*reached their limit")
def test_request_selects_one_of_several_adapters_on_shared_backbone(model, adapter_directory, backbone_directory):
    text_model = randomize_readout(
        get_relit_model(backbone_directory, create_tiny_config("general", max_answer_tokens=3))
    )
    text_model.save_pretrained("text")
    models = load_models(argparse.Namespace(adapters=[f"labels={adapter_directory}", "text"]))
    assert models["labels"].backbone is models["text"].backbone
    client = TestClient(create_app(models))
    assert client.get("/adapters").json() == {"adapters": ["labels", "text"]}
    for name, expected_model in {"labels": model, "text": text_model}.items():
        records = client.post("/predict", json={"rows": ROWS[:2], "adapter": name}).json()["predictions"]
        assert [record["prediction"] for record in records] == answer(expected_model, ROWS[:2])
    for fields, expected_status in (({}, 422), ({"adapter": "other"}, 404)):
        response = client.post("/predict", json={"rows": ROWS[:1], **fields})
        assert response.status_code == expected_status and "['labels', 'text']" in response.json()["detail"]


def test_adapter_of_another_backbone_is_rejected_at_startup(adapter_directory):
    get_relit_model(create_tiny_backbone(seed=1), create_tiny_config("general")).save_pretrained("other")
    with pytest.raises(ValueError, match=r"Cannot load other .* not the backbone"):
        load_models(argparse.Namespace(adapters=[str(adapter_directory), "other"]))


@pytest.mark.parametrize("arguments", [["a=x", "a=y"], ["x", "x"], ["=x"], ["a="]])
def test_adapter_arguments_need_unique_names_and_paths(arguments):
    with pytest.raises(ValueError, match="NAME=DIR"):
        parse_adapter_paths(arguments)


def test_batcher_groups_interleaved_requests_by_adapter():
    batches = []

    def predict_rows(rows, options):
        batches.append((options["adapter"], [row.number for row in rows]))
        return [{"row": row.number} for row in rows]

    async def submit_requests():
        batcher = Batcher(predict_rows, max_queued_rows=10)
        submissions = [batcher.submit([Row(index, "?")], {"adapter": name}) for index, name in enumerate("abab")]
        return await asyncio.gather(*submissions)

    assert asyncio.run(submit_requests()) == [[{"row": index}] for index in range(4)]
    assert batches == [("a", [0, 2]), ("b", [1, 3])]


def parse_metrics(response):
    samples = [sample for family in text_string_to_metric_families(response.text) for sample in family.samples]
    return {" ".join([sample.name, *sample.labels.values()]): sample.value for sample in samples}


def test_metrics_count_requests_and_rows(model):
    client = TestClient(create_app(model))
    client.post("/predict", json={"rows": [*ROWS, {}]})
    client.post("/predict", json={})
    expected = {"relit_requests_total 200": 1, "relit_requests_total 422": 1, "relit_request_duration_seconds_count": 2}
    expected |= {"relit_rows_total answered": 10, "relit_rows_total error": 1, "relit_batch_rows_sum": 11}
    assert expected.items() <= parse_metrics(client.get("/metrics")).items()


def test_create_app_rejects_options_that_model_cannot_run(model, monkeypatch):
    with pytest.raises(ValueError, match="cannot score 'Perhaps'"):
        create_app(model, {"choices": ["True", "Perhaps"]})
    # An export raises on too many thinking steps only when it runs.
    monkeypatch.setattr(model, "score_choices", Mock(side_effect=ValueError("too many thinking steps")))
    with pytest.raises(ValueError, match="too many thinking steps"):
        create_app(model, {"thinking_steps": 99})


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"{", 422, "Invalid JSON"),
        (b" " * (MAX_BODY_BYTES + 1), 413, "at most 1,000,000 bytes"),
        ({"rows": []}, 422, "at least 1"),
        ({"rows": ROWS * 101}, 422, "at most 1000"),
        ({"rows": ROWS, "explian": True}, 422, "explian"),
        ({"rows": [{"claim": "So?"}]}, 422, "No column holds the question"),
        ({"rows": [{}]}, 422, "Row 1: the question is empty"),
        ({"rows": ROWS, "top_k": 0}, 422, "top_k"),
        ({"rows": ROWS, "choices": ["True", "Perhaps"]}, 422, "cannot score 'Perhaps'"),
        ({"rows": ROWS, "choices": ["a " * 5000, "b"]}, 422, "A choice may have 4,000 characters"),
    ],
    ids=range(10),
)
def test_invalid_request_is_rejected_with_cause(model, body, status, cause):
    response = TestClient(create_app(model)).post(
        "/predict", **{"content" if isinstance(body, bytes) else "json": body}
    )
    assert response.status_code == status and cause in response.json()["detail"]
    assert "--columns" not in response.text


def test_token_is_required_except_for_health(model):
    client = TestClient(create_app(model, token="s3cret"))
    header_sets = [{}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer s3cret"}]
    for headers, expected in zip(header_sets, [401, 401, 200], strict=True):
        assert client.post("/predict", json={"rows": ROWS}, headers=headers).status_code == expected
        assert client.get("/metrics", headers=headers).status_code == expected
    assert client.get("/health").status_code == 200


def submit_while_busy(submissions, max_queued_rows):
    """Submit each (questions, options) pair while the first is running. Return the results and the batches."""
    batches, started, released = [], threading.Event(), threading.Event()

    def predict_rows(rows, options):
        batches.append([row.question for row in rows])
        started.set()
        released.wait(10)
        if "private" in batches[-1]:
            raise RuntimeError("private")
        return batches[-1]

    async def submit_all():
        batcher, tasks = Batcher(predict_rows, max_queued_rows), []
        for questions, options in submissions:
            tasks.append(asyncio.create_task(batcher.submit([Row(1, text) for text in questions], options)))
            await asyncio.to_thread(started.wait, 10)
        released.set()
        return await asyncio.gather(*tasks, return_exceptions=True)

    return asyncio.run(submit_all()), batches


def test_batcher_merges_requests_isolates_failures_and_limits_queue(caplog):
    results, batches = submit_while_busy([([text], {}) for text in ("a", "b", "private", "c", "d")], max_queued_rows=3)
    assert batches[:2] == [["a"], ["b", "private", "c"]]
    assert [results[index] for index in (0, 1, 3)] == [["a"], ["b"], ["c"]]
    assert isinstance(results[2], InferenceError) and isinstance(results[4], QueueFullError)
    assert "private" not in caplog.text


def test_batcher_interleaves_large_request_with_others():
    results, batches = submit_while_busy([(["a", "b", "c"], {"explain": True}), (["d"], {})], max_queued_rows=10)
    assert batches == [["a"], ["d"], ["b"], ["c"]] and results == [["a", "b", "c"], ["d"]]


def wait_until(predicate):
    deadline = time.monotonic() + 20
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextmanager
def run_server_thread(app):
    server = uvicorn.Server(uvicorn.Config(app, port=0, log_config=None))
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        wait_until(lambda: server.started)
        yield server.servers[0].sockets[0].getsockname()[1]
    finally:
        server.should_exit = True
        thread.join(20)
    assert not thread.is_alive()


def send_request(port, payload, missing_bytes=0):
    body, connection = json.dumps(payload), socket.create_connection(("127.0.0.1", port), timeout=20)
    head = f"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body) + missing_bytes}\r\n\r\n"
    connection.sendall((head + body).encode())
    return connection


def get_metric(port, name):
    return parse_metrics(requests.get(f"http://127.0.0.1:{port}/metrics", timeout=20)).get(name)


def test_disconnect_cancels_running_and_queued_requests(model, monkeypatch):
    started, finished = threading.Event(), threading.Event()

    def find_evidence_slowly(question, context, text, answer_contexts, *_):
        started.set()
        for _ in range(1000):
            answer_contexts([context])
            time.sleep(0.02)
        finished.set()

    monkeypatch.setattr("relit_hf.inference.predict.find_evidence", find_evidence_slowly)
    with run_server_thread(create_app(model, max_queued_rows=len(ROWS))) as port:
        with send_request(port, {"rows": ROWS[:1], "explain": True}):
            assert started.wait(20)
            with send_request(port, {"rows": ROWS}):
                wait_until(lambda: get_metric(port, "relit_queued_rows") == len(ROWS))
            wait_until(lambda: get_metric(port, "relit_queued_rows") == 0)
        response = requests.post(f"http://127.0.0.1:{port}/predict", json={"rows": ROWS}, timeout=20)
        assert response.status_code == 200 and not finished.is_set()
        assert get_metric(port, "relit_requests_total 499") == 2
        assert get_metric(port, "relit_batch_rows_sum") == 1 + len(ROWS)


def test_incomplete_upload_times_out_without_traceback(model, monkeypatch, caplog):
    monkeypatch.setattr("relit_hf.serving.app.UPLOAD_TIMEOUT", 1)
    with run_server_thread(create_app(model)) as port:
        stalled_connection = send_request(port, {}, missing_bytes=10)
        send_request(port, {}, missing_bytes=10).close()
        wait_until(lambda: get_metric(port, "relit_requests_total 499") == 1)
    with stalled_connection:  # the server has shut down while it was open
        assert stalled_connection.recv(100).startswith(b"HTTP/1.1 408")
    assert "Traceback" not in caplog.text


@contextmanager
def run_server_process(*command, **environment):
    with socket.socket() as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        port = probe_socket.getsockname()[1]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "env": os.environ | environment}
    with subprocess.Popen([sys.executable, "-m", *map(str, command), "--port", str(port)], **options) as process:
        try:
            while process.poll() is None:
                with suppress(requests.ConnectionError):
                    requests.get(f"http://127.0.0.1:{port}/health", timeout=30)
                    break
                time.sleep(0.2)
            assert process.poll() is None, process.stdout.read()
            yield process, f"http://127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM")
@pytest.mark.slow
def test_serve_ignores_web_concurrency_drains_on_sigterm_and_logs_no_text(adapter_directory):
    with run_server_process("relit_hf", "serve", adapter_directory, RELIT_API_TOKEN="s3cret", WEB_CONCURRENCY="2") as (
        process,
        url,
    ):
        upload_started = threading.Event()

        def stream_body():
            yield b'{"rows": '
            time.sleep(0.5)
            upload_started.set()
            time.sleep(0.5)
            yield json.dumps(ROWS).encode() + b"}"

        with ThreadPoolExecutor() as pool:
            response_future = pool.submit(
                requests.post, f"{url}/predict?q=red", stream_body(), headers={"Authorization": "Bearer s3cret"}
            )
            upload_started.wait(10)
            process.send_signal(signal.SIGTERM)
            assert len(response_future.result().json()["predictions"]) == len(ROWS)
        log = process.communicate(timeout=30)[0]
    assert "127.0.0.1" in log and "q=red" not in log and ROWS[0]["question"] not in log and "s3cret" not in log


@pytest.mark.slow
def test_transformers_serve_runs_chat_adapter(backbone_directory, tmp_path):
    from openai import OpenAI

    conversations = [
        [{"role": "user", "content": f"Ann is {color}"}, {"role": "assistant", "content": color}]
        for color in ("red", "blue")
    ]
    model = get_relit_model(backbone_directory, create_tiny_config("general"))
    trainer = ReLITTrainer(
        model,
        create_quick_arguments(tmp_path / "chat"),
        train_dataset=[{"messages": messages} for messages in conversations],
    )
    trainer.train()
    trainer.save_model()
    with pytest.warns(UserWarning, match="limit of tokens"):
        (expected,) = answer(model, [{"messages": conversations[0][:1]}], max_new_tokens=4)
    command = "transformers.cli.transformers", "serve", "--trust-remote-code", "--host", "127.0.0.1"
    with run_server_process(*command, HF_MODULES_CACHE=str(tmp_path / "modules")) as (_, url):
        client = OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
        reply = client.chat.completions.create(
            model=str(tmp_path / "chat"), messages=conversations[0][:1], max_tokens=4
        )
    assert reply.choices[0].message.content.strip() == expected
