"""Measures how many passages a second a gateway reranks, against OpenVINO and ONNX Runtime.

The peers run in this process, with no HTTP, in float32. Each first tries several set-ups, and
keeps its fastest. They need the packages onnx, onnxruntime and openvino.
"""

import json
import os
import random
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from harness.cli import Args, Script
from harness.client import Json, send
from harness.rounds import alternate, compare
from harness.servers import serving
from numpy.typing import NDArray
from tokenizers import Tokenizer

from llm_proto.hub.model_files import ModelFiles

Inputs = dict[str, NDArray[np.int64]]
Runner = Callable[[list[Inputs]], list[NDArray[np.float32]]]  # from batches to their logits
Rerank = Callable[[list[str]], list[float]]

_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
_QUERY = "when does the river market open in winter"
_WORDS = ["the", "of", "and", "to", "river", "market", "engine", "garden", "winter", "letter"]
_NAMES = ["input_ids", "attention_mask", "token_type_ids"]
_BATCHES = 1, 4, 16
_PAUSE = 0.2  # seconds, for the last side's threads to stop spinning


def export(model: str, path: Path) -> None:
    """Saves the model for ONNX, with attention in the plain form that both peers can fuse."""
    import torch
    from transformers import AttentionInterface, AutoModelForSequenceClassification

    def attend(_: Any, q: Any, k: Any, v: Any, mask: Any, scaling: float, **rest: Any) -> Any:
        weights = (q @ k.transpose(2, 3) / (1 / scaling) + mask).softmax(-1)
        return (weights @ v).transpose(1, 2), None

    AttentionInterface.register("plain", attend)
    theirs = AutoModelForSequenceClassification.from_pretrained(model, attn_implementation="plain")

    class Logits(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = theirs

        def forward(self, ids: Any, mask: Any, types: Any) -> Any:
            added = (1 - mask.unsqueeze(1).unsqueeze(2).float()) * -10000
            return self.model(ids, attention_mask=added, token_type_ids=types).logits

    example = tuple(torch.ones(2, 8, dtype=torch.int64) for _ in _NAMES)
    axes = {name: {0: "batch", 1: "tokens"} for name in _NAMES}
    options: dict[str, Any] = {"input_names": _NAMES, "dynamic_axes": axes, "opset_version": 17}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(Logits().eval(), example, path, dynamo=False, **options)


def openvino_runners(path: Path) -> Iterator[tuple[str, Runner]]:
    # Importing it would send a report over the network.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    def run(queue: Any, batches: list[Inputs]) -> list[NDArray[np.float32]]:
        logits = {}
        queue.set_callback(lambda done, i: logits.update({i: done.get_output_tensor().data.copy()}))
        for i, batch in enumerate(batches):
            queue.start_async(batch, i)
        queue.wait_all()
        return [logits[i] for i in range(len(batches))]

    for name, streams in ("one stream", 1), ("a stream for each core", _cores()):
        options = {"INFERENCE_PRECISION_HINT": "f32", "NUM_STREAMS": streams}
        options |= {"INFERENCE_NUM_THREADS": _cores()}
        compiled = openvino.Core().compile_model(path, "CPU", options)
        yield name, partial(run, openvino.AsyncInferQueue(compiled, streams))


def onnxruntime_runners(path: Path, config: Json) -> Iterator[tuple[str, Runner]]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    from onnxruntime.transformers.optimizer import optimize_model

    def run(session: Any, callers: int, batches: list[Inputs]) -> list[NDArray[np.float32]]:
        with ThreadPoolExecutor(callers) as pool:
            return list(pool.map(lambda batch: session.run(None, batch)[0], batches))

    onnxruntime.disable_telemetry_events()
    sizes = config["num_attention_heads"], config["hidden_size"]
    optimized = optimize_model(str(path), "bert", *sizes, opt_level=0)
    optimized.save_model_to_file(fused := str(path.with_stem("fused")))
    counts = {op: n for op, n in optimized.get_fused_operator_statistics().items() if n}
    print(f"ONNX Runtime has fused {counts}")
    for name, callers in ("one caller", 1), ("a caller for each core", _cores()):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = _cores() // callers
        session = onnxruntime.InferenceSession(fused, options, ["CPUExecutionProvider"])
        yield name, partial(run, session, callers)


def peer_scores(tokenizer: Tokenizer, run: Runner, size: int, passages: list[str]) -> list[float]:
    """Tokenizes, and runs batches that are sorted by length, so that they need little padding."""
    encodings = tokenizer.encode_batch_fast([(_QUERY, passage) for passage in passages])
    order = sorted(range(len(passages)), key=lambda i: -len(encodings[i]))
    batches = []
    for start in range(0, len(order), size):
        own = [encodings[i] for i in order[start : start + size]]
        columns = np.zeros((len(_NAMES), len(own), len(own[0])), np.int64)
        for row, one in enumerate(own):
            columns[:, row, : len(one)] = one.ids, one.attention_mask, one.type_ids
        batches.append(dict(zip(_NAMES, columns, strict=True)))
    return list(np.concatenate(run(batches))[np.argsort(order), 0].tolist())


def own_scores(url: str, passages: list[str]) -> list[float]:
    body = {"query": _QUERY, "documents": passages, "use_activation": False}
    with send(f"{url}/v1/rerank", body) as response:
        results = sorted(json.load(response)["results"], key=lambda result: result["index"])
    return [result["relevance_score"] for result in results]


def rate(rerank: Rerank, passages: list[str]) -> float:
    time.sleep(_PAUSE)
    start = time.perf_counter()
    rerank(passages)
    return len(passages) / (time.perf_counter() - start)


def tuned_peers(model: str, passages: list[str]) -> Iterator[tuple[str, Rerank]]:
    """Each peer's set-up with the best of two runs, of which the first also warms it up."""
    files = ModelFiles(model)
    tokenizer = Tokenizer.from_file(str(files.tokenizer_file()))
    tokenizer.no_padding()
    with tempfile.TemporaryDirectory() as folder:
        export(model, path := Path(folder, "model.onnx"))
        peers = {
            "OpenVINO": openvino_runners(path),
            "ONNX Runtime": onnxruntime_runners(path, files.text_config),
        }
        for peer, runners in peers.items():
            set_ups = {
                f"{peer} ({name}, batches of {size})": partial(peer_scores, tokenizer, run, size)
                for name, run in runners
                for size in _BATCHES
            }
            rates = {name: max(rate(s, passages) for _ in range(2)) for name, s in set_ups.items()}
            best = max(rates, key=rates.__getitem__)
            yield best, set_ups[best]


def measure(args: Args) -> None:
    draw = random.Random(0)
    lengths = [draw.randint(30, 120) for _ in range(args.passages)]
    passages = [" ".join(draw.choices(_WORDS, k=length)) for length in lengths]
    peers = {} if args.alone else dict(tuned_peers(args.model, passages))
    with serving(args.model, *args.flags.split()) as gateway:
        sides: list[Rerank] = [partial(own_scores, gateway.url), *peers.values()]
        ours, *theirs = (np.array(side(passages)) for side in sides)
        own, *rates = alternate([partial(rate, s, passages) for s in sides], args.rounds, swap=True)
    print(f"Passages a second: {statistics.median(own):.1f} ({min(own):.1f}-{max(own):.1f})")
    for name, logits, peer_rates in zip(peers, theirs, rates, strict=True):
        print(f"{name}: {compare(own, peer_rates, 'passages a second')}")
        print(f"  Its logits are within {np.abs(logits - ours).max():.1e} of ours.")


def _cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(allowed or 1, psutil.cpu_count(logical=False) or 1)


if __name__ == "__main__":
    script = Script(__doc__)
    script.add_model(_RERANKER)
    script.add_count("--passages", 100, "In one request, of 30 to 120 words each.")
    script.add_count("--rounds", 5)
    script.add_argument("--alone", action="store_true", help="Leave the peers out.")
    script.add_argument(
        "--flags",
        default="--dtype=float32 --fp32-products",
        help="For the gateway. Default: %(default)s, which is the peers' precision.",
    )
    script.run(measure)
