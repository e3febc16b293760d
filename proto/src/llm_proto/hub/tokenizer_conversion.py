"""Has transformers make a tokenizer.json for a checkpoint that has only older files.

It runs in a process of its own, since the gateway must not import transformers.
"""

import os
import subprocess
import sys
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from llm_proto.errors import SetupError
from llm_proto.hub import splitting
from llm_proto.hub.cache import cached_folder

# One of these has the tokens.
VOCABULARY_FILES = (
    "tokenizer.model",
    "tiktoken.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "vocab.json",
    "vocab.txt",
)
OLDER_FILES = (*VOCABULARY_FILES, "merges.txt")
_PROGRAM = Path(__file__).with_name("run_transformers.py")
_SETTINGS = "config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"


def converted_tokenizer(name: str, folder: Path) -> Path:
    """The cached tokenizer.json for the files in `folder`, which are those of the model `name`."""
    paths = [path for file in (*OLDER_FILES, *_SETTINGS) if (path := folder / file).is_file()]
    found = [path.name for path in paths if path.name in VOCABULARY_FILES]
    if not found:
        raise SetupError(
            f"{name!r} has no tokenizer.json, and none of {', '.join(VOCABULARY_FILES)}."
        )
    try:
        sources = [version("transformers").encode(), version("tokenizers").encode()]
        for path in (*paths, _PROGRAM, Path(splitting.__file__)):
            sources += [path.name.encode(), path.read_bytes()]
    except PackageNotFoundError:
        raise SetupError(
            f"{name!r} has no tokenizer.json. To have one made from its {found[0]}, install "
            "transformers, sentencepiece and tiktoken."
        ) from None
    except OSError as error:
        raise SetupError(f"Cannot read the tokenizer of {name!r}: {error}.") from None

    def write(target: Path) -> None:
        # tiktoken would cache a file by its path alone.
        env = os.environ | {"HF_HUB_OFFLINE": "1", "TIKTOKEN_CACHE_DIR": ""}
        command = [
            sys.executable,
            "-P",
            "-m",
            f"{__package__}.{_PROGRAM.stem}",
            str(folder),
            str(target),
        ]
        done = subprocess.run(
            command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        if done.returncode:
            cause = (done.stderr.strip() or f"status {done.returncode}").splitlines()[-1]
            raise SetupError(
                f"{name!r} has no tokenizer.json, and transformers cannot make one from its "
                f"{found[0]} without code from the checkpoint, which is never run ({cause[:300]})."
            )

    return cached_folder("tokenizers", sources, write) / "tokenizer.json"
