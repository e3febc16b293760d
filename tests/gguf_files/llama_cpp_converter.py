"""Converts checkpoints with llama.cpp's converter: each FOLDER to FOLDER/model.gguf.

It runs in a process of its own, with llama.cpp's source and its own `gguf` on the path.
"""

import json
import sys
import traceback
from pathlib import Path

import gguf
from conversion import ModelBase, ModelType, get_model_architecture, get_model_class
from conversion.base import TextModel


def convert(folder):
    architecture = get_model_architecture(ModelBase.load_hparams(folder, False), ModelType.TEXT)
    options = dict.fromkeys(("fuse_qkv", "fuse_gate_up_exps"), folder.name.endswith("+fused"))
    kind = get_model_class(architecture)
    kind.no_mtp = not folder.name.endswith("+mtp")
    if folder.name.startswith("mimo"):  # it needs the published keys, which transformers moves
        options["hparams"] = json.loads((folder / "config.json").read_text())
    model = kind(folder, gguf.LlamaFileType.ALL_F32, folder / "model.gguf", eager=True, **options)
    # It knows tokenizers by their hashes, and has not met the tests' own.
    inner = getattr(model, "impl", model)
    inner.get_vocab_base_pre = lambda tokenizer: "gpt-2"
    inner.set_vocab = lambda: TextModel._set_vocab_gpt2(inner)
    model.write()


for name in sys.argv[1:]:
    try:
        convert(Path(name))
    except Exception:
        Path(name, "error.txt").write_text(traceback.format_exc())
