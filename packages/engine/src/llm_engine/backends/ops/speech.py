"""The op that applies Whisper's rules of decoding to logits."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from llm_engine.backends.buffers import SlotState
from llm_engine.backends.ops.examples import VOCAB, ExampleInputs
from llm_engine.backends.ops.registry import op
from llm_engine.backends.ops.sampling import choices


@dataclass(frozen=True)
class SpeechRules:
    """The tokens that the rules name. In order of id: text, `end`, other marks, and timestamps."""

    earliest: Tensor  # int32 [vocabulary]: the first place in an output that each token may have
    end: int
    no_speech: int
    no_timestamps: int  # the last token before the timestamps
    latest_start: int  # the last timestamp with which an output may begin


@op
def speech_rules(
    backend: object,
    logits: Tensor,
    slots: Tensor,
    ends: Tensor,
    state: SlotState,
    rules: SpeechRules,
) -> None:
    """Sets to minus infinity the tokens that may not follow each entry that `sample` chooses for.

    Only `end` follows `no_speech`. Otherwise `earliest` applies. Unless the prompt has
    `no_timestamps`, an output is segments, each of a timestamp, text, and a later timestamp; and a
    timestamp comes next if all that are allowed are together likelier than any other token.
    """
    first = rules.no_timestamps + 1
    for row, slot, position in choices(slots, ends, state):
        scores, tokens = logits[row], state.tokens[slot, :position].tolist()
        if tokens[-1] == rules.no_speech:
            scores[: rules.end] = scores[rules.end + 1 :] = -torch.inf
            continue
        length = int(state.prompt_lengths[slot])
        prompt, output = tokens[:length], tokens[length:]
        scores[rules.earliest > len(output)] = -torch.inf
        if rules.no_timestamps in prompt:
            continue
        scores[rules.no_timestamps] = -torch.inf
        last = next((token for token in reversed(output) if token >= first), rules.no_timestamps)
        if not output:
            scores[:first] = scores[rules.latest_start + 1 :] = -torch.inf
        elif output[-1] < first:  # within a segment
            scores[first : last + 1] = -torch.inf
        elif len(output) == 1 or output[-2] >= first:  # one has begun
            scores[first:] = -torch.inf
        else:  # one has ended, and the next may begin at the same time
            scores[: rules.end] = scores[first:last] = -torch.inf
        if scores[first:].float().logsumexp(0) > scores[:first].max():
            scores[:first] = -torch.inf


@speech_rules.example
def _(given: ExampleInputs) -> list[Tensor]:
    earliest = given.ints([0, 1, 99, 2, *[0] * (VOCAB - 4)])
    rules, batch, results = SpeechRules(earliest, 30, 35, 36, 50), given.batch(), []
    # Slot 0 has 8 tokens of output, slot 1 none, and slot 2 two.
    for prompt_end, *output in ((1, 40, 7), (1, 7, 60), (1, 44, 44), (36, 7, 40), (35, 7, 35)):
        tokens = given.tokens.int()
        tokens[0, 9] = tokens[1, 4] = tokens[2, 1] = prompt_end
        tokens[0, 16:18] = tokens[2, 2:4] = torch.tensor(output)
        logits, state = given.per_sequence(VOCAB), replace(given.state(), tokens=given.put(tokens))
        for likeliest in (0, 9):  # whether a text token outweighs the timestamps
            raised = given.read(logits).index_fill(1, torch.tensor([5, 30]), likeliest)
            results.append(masked := given.put(raised))
            speech_rules.bind(given.backend)(masked, batch.slots, batch.ends, state, rules)
    return results
