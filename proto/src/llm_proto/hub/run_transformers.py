"""The program that writes a tokenizer.json: `MODEL_FOLDER TARGET_FOLDER`. Nothing imports it."""

import json
import sys
from pathlib import Path

from llm_proto.hub.splitting import SPLITTINGS


def _convert(folder: Path) -> str:
    sys.modules["torch"] = None  # type: ignore[assignment]  # it would take most of the time
    from transformers import AutoTokenizer, TokenizersBackend

    if (folder / "tiktoken.model").is_file():
        # Kimi's pattern is in its code alone, and transformers would split as Llama 3 does.
        inner = TokenizersBackend.from_pretrained(folder, trust_remote_code=False).backend_tokenizer
        steps = {"pre_tokenizer": SPLITTINGS["kimi-k2"].pre_tokenizer}
        return json.dumps(json.loads(inner.to_str()) | steps)
    inner = AutoTokenizer.from_pretrained(folder, trust_remote_code=False).backend_tokenizer
    # Given no file of its own kind, a tokenizer's class makes do with its special tokens.
    if inner.get_vocab_size(with_added_tokens=False) <= len(inner.get_added_tokens_decoder()):
        raise ValueError("its tokenizer_class finds no vocabulary in these files")
    return str(inner.to_str())


if __name__ == "__main__":
    try:
        Path(sys.argv[2], "tokenizer.json").write_text(_convert(Path(sys.argv[1])), "utf-8")
    except Exception as error:  # transformers raises many kinds
        sys.exit(" ".join(str(error).split()) or repr(error))
