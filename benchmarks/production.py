"""The pretrained adapter in production: cold start, warm latency, throughput, and the server under load.

python -m benchmarks.production EXPORT [--baseline]

EXPORT is the directory of `relit export --output EXPORT`. `--baseline` also times flan-t5-base on the same rows.
"""

import argparse
import asyncio
import compileall
import json
import socket
import subprocess
import sys
import time
from functools import partial
from itertools import count, islice
from pathlib import Path
from statistics import median, quantiles

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import relit_hf
from relit_hf import READY_ADAPTER, ReLITForCausalLM, ReLITOnnxModel, explain, predict
from relit_hf.nn.hardware import has_fast_bfloat16

from .evidence import configure_benchmark_process
from .ready import PROMPTS
from .tables import table
from .timing import time_call

BULK_ROW_COUNT = 500
BASELINE_ROW_COUNT = 32
BASELINE_MODEL = "google/flan-t5-base"
LOAD_SECONDS = 5
ROW_IDS = count(1)
POLICIES_PATH = Path(__file__).parent / "data" / "policies_validation.jsonl"
# A new process reports its own peak memory, since a child's ru_maxrss starts from its parent's.
COLD_START_SCRIPT = """import re, sys; from relit_hf.cli.main import main; main(sys.argv[1:])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])"""


def make_rows(row_count: int, sentence_count: int = 10, shares_rules: bool = False) -> list[dict[str, str]]:
    """Return rows with a three-sentence proof among distractors.

    No sentence occurs twice in a run, so that no cache helps. With `shares_rules`, only the fact and the question vary.
    """
    rows = []
    for row_id in islice(ROW_IDS, row_count):
        name, rule_id = f"Ann{row_id}", 0 if shares_rules else row_id
        proof = [f"{name} is a grade{rule_id} nurse.", f"Grade{rule_id} nurses are insured."]
        proof.append(f"Anyone who is insured can enter lab{rule_id}.")
        distractors = [f"Members of team{rule_id} must wear badge {index + 1}." for index in range(sentence_count - 3)]
        context = " ".join([*distractors[::2], *proof, *distractors[1::2]])
        rows.append({"context": context, "question": f"Can {name} enter lab{rule_id}?"})
    return rows


def measure_cold_start(adapter: str) -> str:
    (row,) = make_rows(1)
    command = [sys.executable, "-c", COLD_START_SCRIPT, "ask", adapter, row["question"], "--context", row["context"]]
    runs = []
    for _ in range(3):
        start_time = time.perf_counter()
        stdout = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        runs.append((time.perf_counter() - start_time, int(stdout.split()[-1]) / 1000))
    return "{:.2f} s, {:.0f} MB".format(*sorted(runs)[1])


def measure_warm_inference(model: object) -> list[str]:
    latencies = [
        median(time_call(partial(predict, model, [row])) for row in make_rows(50, shares_rules=shares_rules))
        for shares_rules in (False, True)
    ]
    evidence_seconds = median(time_call(partial(explain, model, **row)) for row in make_rows(5, sentence_count=100))
    rows_per_second = BULK_ROW_COUNT / time_call(partial(predict, model, make_rows(BULK_ROW_COUNT)))
    return [*(f"{1000 * value:.1f} ms" for value in latencies), f"{evidence_seconds:.2f} s", f"{rows_per_second:,.0f}"]


@torch.no_grad()
def measure_baseline_throughput() -> float:
    dtype = torch.bfloat16 if has_fast_bfloat16() else torch.float32
    model = AutoModelForSeq2SeqLM.from_pretrained(BASELINE_MODEL, dtype=dtype)
    prompts = [PROMPTS[0][0].format(**row) for row in make_rows(BASELINE_ROW_COUNT)]
    batch = AutoTokenizer.from_pretrained(BASELINE_MODEL)(prompts, padding=True, return_tensors="pt")
    forward = partial(model, **batch, decoder_input_ids=torch.zeros(BASELINE_ROW_COUNT, 1, dtype=torch.long))
    return BASELINE_ROW_COUNT / min(time_call(forward) for _ in range(2))


async def run_client(port: int, cases: list[tuple[bytes, str]], deadline: float, latencies: list[float]) -> None:
    """Uses plain sockets, since an HTTP client library would use more CPU than the server does."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    while (start_time := time.perf_counter()) < deadline:
        body, expected = cases[len(latencies) % len(cases)]
        writer.write(b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
        headers = (await reader.readuntil(b"\r\n\r\n")).lower()
        response = json.loads(await reader.readexactly(int(headers.split(b"content-length: ")[1].split(b"\r")[0])))
        if response["predictions"][0]["prediction"] != expected:
            raise ValueError(f"The server's answer differs from predict's: {response}")
        latencies.append(time.perf_counter() - start_time)
    writer.close()


async def run_load_test(port: int, cases: list[tuple[bytes, str]], client_count: int) -> list[object]:
    latencies, start_time = list[float](), time.perf_counter()
    await asyncio.gather(*(run_client(port, cases, start_time + LOAD_SECONDS, latencies) for _ in range(client_count)))
    percentiles = quantiles(latencies, n=100)
    return [
        client_count,
        f"{len(latencies) / (time.perf_counter() - start_time):,.0f}",
        *(f"{1000 * percentiles[index]:,.0f}" for index in (49, 98)),
    ]


def measure_server(export_directory: str) -> str:
    """The clients cycle through 100 rows, so after the first cycle the server has seen every sentence."""
    with POLICIES_PATH.open(encoding="utf-8") as file:
        rows = [json.loads(line) for line in file]
    predictions = predict(ReLITOnnxModel.from_pretrained(export_directory), rows)
    cases = [
        (json.dumps({"rows": [row]}).encode(), prediction.text)
        for row, prediction in zip(rows, predictions, strict=True)
    ]
    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        port = probe_socket.getsockname()[1]
    command = [sys.executable, "-m", "relit_hf", "serve", export_directory, "--port", str(port)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            next(line for line in server.stderr or () if "running on" in line)
            table_rows = [asyncio.run(run_load_test(port, cases, client_count)) for client_count in (1, 16, 256)]
        finally:
            server.terminate()
    return table(["Clients", "Requests per second", "Median latency, ms", "99th percentile, ms"], table_rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("export")
    parser.add_argument("--baseline", action="store_true")
    args = parser.parse_args()
    configure_benchmark_process()
    compileall.compile_dir(Path(relit_hf.__file__).parent, quiet=1)  # as pip does on installation
    models = {"Exported": (ReLITOnnxModel, args.export), "PyTorch": (ReLITForCausalLM, READY_ADAPTER)}
    table_rows: list[list[object]] = [
        [name, measure_cold_start(path), *measure_warm_inference(model_class.from_pretrained(path))]
        for name, (model_class, path) in models.items()
    ]
    table_rows += [["flan-t5-base", "", "", "", "", f"{measure_baseline_throughput():.1f}"]] if args.baseline else []
    header = ["", "Cold `ask`", "One answer", "With known rules", "Evidence in 100 sentences", "Rows per second"]
    print(table(header, table_rows), end="\n\n")
    print(measure_server(args.export))


if __name__ == "__main__":
    main()
