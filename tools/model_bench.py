"""What adapters cost, and what a second question on a picture saves, through a gateway."""

import argparse
import base64
import io
import json
import random
import statistics
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import peft
import transformers
from cluster import MODEL, gateway
from PIL import Image

_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_STREAMS, _RANK, _PROMPT, _OUTPUT = 8, 16, 32, 96


def seconds_for(url: str, bodies: list[dict[str, Any]]) -> float:
    def send(body: dict[str, Any]) -> None:
        urllib.request.urlopen(url, json.dumps(body).encode()).read()

    began = time.perf_counter()
    with ThreadPoolExecutor(len(bodies)) as pool:
        list(pool.map(send, bodies))
    return time.perf_counter() - began


def lora(folder: Path, model: str | None, rounds: int) -> None:
    model, names = model or MODEL, [f"adapter{i}" for i in range(_STREAMS)]
    config = peft.LoraConfig(r=_RANK, target_modules="all-linear", init_lora_weights=False)
    for name in names:
        base = transformers.AutoModelForCausalLM.from_pretrained(model)
        peft.get_peft_model(base, config).save_pretrained(str(folder / name))

    def rate(url: str, models: list[str]) -> float:
        common = {"max_tokens": _OUTPUT, "ignore_eos": True, "temperature": 0}
        prompts = (random.sample(range(100, 30000), _PROMPT) for _ in models)
        bodies = [common | {"model": m, "prompt": p} for m, p in zip(models, prompts, strict=True)]
        return _STREAMS * _OUTPUT / seconds_for(f"{url}/v1/completions", bodies)

    with ExitStack() as stack:
        flags, modules = ["--speculative-config=none"], [f"{n}={folder / n}" for n in names]
        plain, adapted = (
            stack.enter_context(gateway(model, own, 1, folder / f"{len(own)}.log")).url
            for own in (flags, [*flags, "--lora-modules", *modules])
        )
        _, *pairs = [
            (rate(adapted, names), rate(plain, [""] * _STREAMS)) for _ in range(rounds + 1)
        ]
    report("tokens/s with adapters and without", pairs)


def picture(folder: Path, model: str | None, rounds: int) -> None:
    def first_token(url: str, data: bytes, question: str) -> float:
        image = {"url": f"data:image/png;base64,{base64.b64encode(data).decode()}"}
        content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": question}]
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
        return seconds_for(f"{url}/v1/chat/completions", [body])

    pairs = []
    with gateway(model or _VISION_MODEL, [], 1, folder / "log") as served:
        for _ in range(rounds):
            blobs = Image.frombytes("RGB", (16, 12), random.randbytes(16 * 12 * 3))
            blobs.resize((640, 480)).save(file := io.BytesIO(), "PNG")
            first = first_token(served.url, file.getvalue(), "What is in this picture?")
            pairs.append((first, first_token(served.url, file.getvalue(), "Name its colours.")))
    report("s to the first token of a first and a second question", pairs)


def report(name: str, pairs: list[tuple[float, float]]) -> None:
    ratios = sorted(a / b for a, b in pairs)
    first, second = map(statistics.median, zip(*pairs, strict=True))
    print(
        f"{first:.2f} and {second:.2f} {name}; median ratio {statistics.median(ratios):.2f}, "
        f"from {ratios[0]:.2f} to {ratios[-1]:.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["lora", "picture"])
    parser.add_argument("--model")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        {"lora": lora, "picture": picture}[args.measure](Path(folder), args.model, args.rounds)


if __name__ == "__main__":
    main()
