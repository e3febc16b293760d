"""Measures what adapters cost, a picture's first token, or embeddings, through a gateway."""

import base64
import io
import random
import statistics
import tempfile
from functools import partial

from harness.cli import MODEL, VISION_MODEL, Args, Script
from harness.client import all_at_once, seconds_for
from harness.rounds import alternate, compare
from harness.servers import serving
from PIL import Image

_STREAMS, _RANK, _PROMPT, _OUTPUT = 8, 16, 32, 96
_EMBEDDER, _TEXTS = "sentence-transformers/all-MiniLM-L6-v2", 256
_WORDS = ["the", "of", "and", "to", "river", "market", "engine", "garden", "winter", "letter"]


def lora(args: Args) -> None:
    """Compares streams that each have their own adapter with streams of the base model."""
    model, names = args.model or MODEL, [f"adapter{i}" for i in range(_STREAMS)]
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            _save_random_adapter(model, f"{folder}/{name}")
        flag, modules = "--speculative-config=none", [f"{name}={folder}/{name}" for name in names]
        with (
            serving(model, flag) as plain,
            serving(model, flag, "--lora-modules", *modules) as adapted,
        ):
            sides = partial(_rate, adapted.url, names), partial(_rate, plain.url, [""] * _STREAMS)
            alternate(sides, 1)  # warm-up
            own, baseline = alternate(sides, args.rounds)
    print(f"With adapters and without: {compare(own, baseline, 'tokens/s')}")


def _save_random_adapter(model: str, folder: str) -> None:
    # These take many seconds to import, and nothing else here needs them.
    import peft
    import transformers

    config = peft.LoraConfig(r=_RANK, target_modules="all-linear", init_lora_weights=False)
    base = transformers.AutoModelForCausalLM.from_pretrained(model)
    peft.get_peft_model(base, config).save_pretrained(folder)


def _rate(url: str, models: list[str]) -> float:
    common = {"max_tokens": _OUTPUT, "ignore_eos": True, "temperature": 0}
    prompts = (random.sample(range(100, 30000), _PROMPT) for _ in models)
    bodies = [common | {"model": m, "prompt": p} for m, p in zip(models, prompts, strict=True)]
    _, seconds = all_at_once(partial(seconds_for, f"{url}/v1/completions"), bodies)
    return _STREAMS * _OUTPUT / seconds


def picture(args: Args) -> None:
    """Compares the TTFT of the first question on a new picture with that of the second."""
    first, second = [], []
    with serving(args.model or VISION_MODEL) as gateway:
        for _ in range(args.rounds):
            blobs = Image.frombytes("RGB", (16, 12), random.randbytes(16 * 12 * 3))
            blobs.resize((640, 480)).save(file := io.BytesIO(), "PNG")
            first.append(_ttft(gateway.url, file.getvalue(), "What is in this picture?"))
            second.append(_ttft(gateway.url, file.getvalue(), "Name its colours."))
    print(f"TTFT of a first and a second question: {compare(first, second, 's', decimals=2)}")


def _ttft(url: str, png: bytes, question: str) -> float:
    image = {"url": f"data:image/png;base64,{base64.b64encode(png).decode()}"}
    content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": question}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
    return seconds_for(f"{url}/v1/chat/completions", body)


def embeddings(args: Args) -> None:
    """Measures the texts a second of one request with many, of 20 to 110 words each."""

    def rate(url: str) -> float:
        texts = [" ".join(random.choices(_WORDS, k=random.randint(20, 110))) for _ in range(_TEXTS)]
        body = {"input": texts, "encoding_format": "base64"}
        return _TEXTS / seconds_for(f"{url}/v1/embeddings", body)

    with serving(args.model or _EMBEDDER) as gateway:
        _, *rates = (rate(gateway.url) for _ in range(1 + args.rounds))  # the first is a warm-up
    print(f"Texts a second: {statistics.median(rates):.0f} ({min(rates):.0f}-{max(rates):.0f})")


if __name__ == "__main__":
    script = Script(__doc__)
    chosen = script.add_measures(lora, picture, embeddings)
    script.add_argument(
        "--model", help=f"Default, by measure: {MODEL}, {VISION_MODEL}, {_EMBEDDER}."
    )
    script.add_count("--rounds", 5)
    script.run(chosen)
