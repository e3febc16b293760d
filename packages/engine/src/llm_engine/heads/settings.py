"""The settings of `engine-train-heads`."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from llm_proto.settings import Positive, Settings

HeadMethod = Literal["eagle3", "eagle", "medusa"]


@dataclass(frozen=True, kw_only=True)
class TrainingSettings(Settings):
    """The flags of `engine-train-heads`."""

    output_dir: Annotated[str, "Gets the corpus, and a folder for each method."] = "heads"
    method: Annotated[tuple[HeadMethod, ...], "The heads to train."] = ("eagle3",)
    prompts: Annotated[
        str | None, "A text file of users' messages, one to a line. Default: the model writes them."
    ] = None
    chat_template: Annotated[str | None, "Its text, for a model that has none."] = None
    num_tokens: Annotated[
        Positive, "Of answers to learn from. A corpus that is already there is used as it is."
    ] = 500_000
    output_len: Annotated[Positive, "The most tokens of one answer."] = 256
    held_out: Annotated[Positive, "Prompts that are kept for measuring the acceptance."] = 32
    epochs: Annotated[Positive, "Passes over the corpus."] = 2
    learning_rate: Annotated[Annotated[float, Meta(gt=0, le=1)], "AdamW's, at its peak."] = 2e-3
    draft_vocab_size: Annotated[
        Positive, "Medusa and EAGLE-3 draft only so many of the commonest tokens."
    ] = 4096
    depth: Annotated[
        Annotated[int, Meta(ge=1, le=8)], "Medusa's heads, and the draft length that is measured."
    ] = 3
    seed: Annotated[Annotated[int, Meta(ge=0, le=2**31)], "Of the corpus and the training."] = 0
