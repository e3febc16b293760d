"""Checks structured output on real schemas, and times it from a schema to its first mask.

FILE is JSON Lines, perhaps gzipped, of the cases of JSONSchemaBench's MaskBench: each has a `name`,
a `schema`, and `tests`, each with `data` and whether that is `valid`. A schema is right if all its
keywords are enforced, with extra properties allowed, and each instance is accepted or rejected as
its label says. The last line of the output is JSON.
"""

import argparse
import gc
import gzip
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from llm_engine.decoding.grammar.compiler import GrammarCompiler
from llm_engine.decoding.structured_output import Matcher
from llm_proto import InvalidRequest, SamplingParams, StructuredOutputsParams
from llm_proto.hub.model_files import ModelFiles
from llm_proto.request import Request
from llm_text.model import TextModel


class Bench:
    """The steps that a request's schema takes in a gateway and in a worker."""

    def __init__(self, model: str) -> None:
        files = ModelFiles(model)
        self._text = TextModel(files)
        config = files.text_config
        self._compiler = GrammarCompiler(self._text.vocabulary(config["vocab_size"]))
        self._masks = np.zeros((1, -(-config["vocab_size"] // 32)), np.int32)
        self.compile_seconds: list[float] = []
        self.mask_seconds: list[float] = []
        self.matcher(self.request({"uniqueItems": True}))  # which indexes the vocabulary

    def request(self, schema: Any) -> Request:
        given = StructuredOutputsParams(
            json=schema if isinstance(schema, dict) else json.dumps(schema),
            disable_additional_properties=False,
        )
        prompt = np.zeros(1, np.int32)
        return self._text.lower([prompt], SamplingParams(structured_outputs=given))[0].request

    def matcher(self, request: Request) -> Matcher:
        assert request.grammar is not None
        return self._compiler.compile(request.grammar).result().matcher(request.stop_token_ids)

    def faults(self, case: dict[str, Any]) -> Iterator[str]:
        start = time.perf_counter()
        try:
            self.matcher(request := self.request(case["schema"])).fill_next_token_bitmask(
                self._masks, 0
            )
        except InvalidRequest as error:
            yield f"refused: {error}"
            return
        finally:
            self.compile_seconds.append(time.perf_counter() - start)
        for i, test in enumerate(case.get("tests", [])):
            rejected_at = self._rejected_at(request, json.dumps(test["data"]))
            if test["valid"] and rejected_at is not None:
                yield f"valid instance {i} rejected at the end of {rejected_at[-60:]!r}"
            elif not test["valid"] and rejected_at is None:
                yield f"invalid instance {i} accepted"

    def _rejected_at(self, request: Request, text: str) -> str | None:
        """The text up to the first token that a mask leaves out, if one does."""
        matcher, tokenizer = self.matcher(request), self._text.tokenizer
        tokens = [*tokenizer.encode(text, False), request.stop_token_ids[0]]
        for i, token in enumerate(tokens):
            start = time.perf_counter()
            try:
                matcher.fill_next_token_bitmask(self._masks, 0)
            except RuntimeError as error:
                return f"{tokenizer.decode(tokens[:i])} ({error})"
            is_allowed = self._masks[0, token // 32] >> token % 32 & 1
            if not (is_allowed and matcher.accept_token(token)):
                return tokenizer.decode(tokens[: i + 1])
            self.mask_seconds.append(time.perf_counter() - start)
        return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="Whose tokenizer to use."
    )
    args = parser.parse_args()
    try:
        with (gzip.open if args.file.suffix == ".gz" else open)(args.file, "rb") as lines:
            cases = [json.loads(line) for line in lines if line.strip()]
    except (OSError, EOFError, ValueError) as error:
        parser.error(f"cannot read {args.file}: {error}")
    if not cases or not all(isinstance(case, dict) and "schema" in case for case in cases):
        parser.error(f"{args.file} needs lines, and each an object with a schema")
    gc.freeze()  # a server does not hold the whole file, and so would not scan it
    bench, right, invalid_accepted = Bench(args.model), 0, 0
    for number, case in enumerate(cases, 1):
        faults = list(bench.faults(case))
        right += not faults
        invalid_accepted += sum(fault.startswith("invalid") for fault in faults)
        for fault in faults:
            print(f"{case.get('name', number)}: {fault}")
    compiles, masks = bench.compile_seconds, bench.mask_seconds or [0.0]
    figures = {"schemas": len(cases), "right": right, "invalid_accepted": invalid_accepted}
    times = {f"p{rank}_ms": np.percentile(compiles, rank) * 1e3 for rank in (50, 99)}
    times |= {f"mask_p{rank}_us": np.percentile(masks, rank) * 1e6 for rank in (50, 99)}
    times["mask_mean_us"] = np.mean(masks) * 1e6
    print(json.dumps(figures | {name: round(float(value), 2) for name, value in times.items()}))


if __name__ == "__main__":
    main()
