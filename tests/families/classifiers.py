"""Small seeded cross-encoders and classifiers. A name is a family and a number of labels."""

import tokenizers
import torch
import transformers

from tests.models import EOS, FAMILIES, VOCAB, randomize, save_tokenizer

LONGEST = 96  # as the tokenizers say
LABELS = ["sad", "calm", "glad"]

_SIZES = {"vocab_size": VOCAB, "hidden_size": 48, "intermediate_size": 70, "pad_token_id": EOS}
_SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 3, "max_position_embeddings": 400}
_MODERN = {"bos_token_id": 257, "eos_token_id": 258, "cls_token_id": 257, "sep_token_id": 258}
_MODERN |= _SIZES | {"num_hidden_layers": 3, "local_attention": 16}
_BERT_PAIR = "[CLS] $A [SEP] $B:1 [SEP]:1"
_ROBERTA_PAIR = "[CLS] $A [SEP] [SEP] $B:0 [SEP]"
_ENCODERS = {
    "bert": (lambda: transformers.BertConfig(**_SIZES), _BERT_PAIR),
    "roberta": (lambda: transformers.RobertaConfig(**_SIZES, type_vocab_size=1), _ROBERTA_PAIR),
    "xlmr": (lambda: transformers.XLMRobertaConfig(**_SIZES), _ROBERTA_PAIR),
    "mpnet": (lambda: transformers.MPNetConfig(**_SIZES | {"pad_token_id": 1}), _ROBERTA_PAIR),
    "distilbert": (
        lambda: transformers.DistilBertConfig(
            vocab_size=VOCAB, dim=48, hidden_dim=70, n_layers=2, n_heads=3
        ),
        _BERT_PAIR,
    ),
    "modernbert": (lambda: transformers.ModernBertConfig(**_MODERN), _BERT_PAIR),
    "modernbert_mean": (
        lambda: transformers.ModernBertConfig(
            **_MODERN,
            classifier_pooling="mean",
            classifier_activation="silu",
            classifier_bias=True,
            norm_bias=True,
        ),
        _BERT_PAIR,
    ),
}
CLASSIFIERS = [
    f"{family}-{labels}"
    for family in (*_ENCODERS, "llama", "qwen3", "gpt2", "gemma2")
    for labels in (1, 3)
]


def save_classifier(name, folder):
    family, _, labels = name.partition("-")
    make, pair = _ENCODERS.get(family) or (FAMILIES[family], None)
    config = make()
    config.id2label = dict(enumerate(LABELS[: int(labels)]))
    config.label2id = {label: i for i, label in config.id2label.items()}
    config.pad_token_id = config.pad_token_id if pair else EOS
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    randomize(model).save_pretrained(folder)
    save_tokenizer(folder, None, ["[CLS]", "[SEP]"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inner = tokenizer.backend_tokenizer
    if pair:
        marks = [(mark, inner.token_to_id(mark)) for mark in ("[CLS]", "[SEP]")]
        inner.post_processor = tokenizers.processors.TemplateProcessing(
            "[CLS] $A [SEP]", pair, marks
        )
    names = ["input_ids", *["token_type_ids"] * (family == "bert"), "attention_mask"]
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<eos>", model_max_length=LONGEST, model_input_names=names
    ).save_pretrained(folder)
