"""The Triton kernel of Whisper's rules of decoding."""

import triton
import triton.language as tl
from torch import Tensor

from llm_engine.backends.buffers import SlotState
from llm_engine.backends.cuda.backend import CudaBackend
from llm_engine.backends.cuda.kernels.sample import row_options
from llm_engine.backends.ops import speech as ops


@ops.speech_rules.register("cuda")
def speech_rules(
    backend: CudaBackend,
    logits: Tensor,
    slots: Tensor,
    ends: Tensor,
    state: SlotState,
    rules: ops.SpeechRules,
) -> None:
    _speech_rules[(len(slots),)](
        logits,
        slots,
        ends,
        state.tokens,
        state.computed,
        state.lengths,
        state.prompt_lengths,
        rules.earliest,
        state.tokens.stride(0),
        logits.stride(0),
        rules.end,
        rules.no_speech,
        rules.no_timestamps,
        rules.latest_start,
        **row_options(logits.shape[1]),
    )


@triton.jit
def _speech_rules(
    logits: tl.tensor,
    slots: tl.tensor,
    ends: tl.tensor,
    tokens: tl.tensor,
    computed: tl.tensor,
    lengths: tl.tensor,
    prompt_lengths: tl.tensor,
    earliest: tl.tensor,
    tokens_stride: tl.tensor,
    STRIDE: tl.constexpr,
    END: tl.constexpr,
    NO_SPEECH: tl.constexpr,
    NO_TIMESTAMPS: tl.constexpr,
    LATEST_START: tl.constexpr,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    FIRST: tl.constexpr = NO_TIMESTAMPS + 1
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    reach = tl.load(ends + row)
    if reach == 0:
        return
    slot = tl.load(slots + row).to(tl.int64)
    position, prompt = tl.load(computed + slot) + reach, tl.load(prompt_lengths + slot)
    if position < tl.load(lengths + slot):
        return
    logits += row * STRIDE
    tokens += slot * tokens_stride

    marks, places = tl.zeros_like(lanes), tl.zeros_like(lanes)
    for base in range(0, position, LANES):
        place = base + lanes
        seen = tl.load(tokens + place, place < position, 0)
        marks += ((seen == NO_TIMESTAMPS) & (place < prompt)).to(tl.int32)
        places = tl.where((seen >= FIRST) & (place >= prompt), place, places)
    count, latest, previous = position - prompt, tl.max(places), tl.load(tokens + position - 1)
    is_silent = previous == NO_SPEECH
    is_timed = (tl.sum(marks) == 0) & (previous != NO_SPEECH)
    last = tl.load(tokens + latest, latest > 0, NO_TIMESTAMPS)
    follows_text = tl.load(tokens + position - 2, count > 1, FIRST) < FIRST
    has_begun = (count > 0) & (previous >= FIRST) & (follows_text == 0)
    has_ended = (count > 0) & (previous >= FIRST) & follows_text
    # With timestamps, the allowed tokens are in two runs.
    text_from = tl.where(count == 0, FIRST, tl.where(has_ended, END, 0))
    times_from = tl.where(has_begun, VOCAB, tl.where(has_ended, last, last + 1))
    times_to = tl.where(count == 0, LATEST_START + 1, VOCAB)

    texts = tl.full((LANES,), float("-inf"), tl.float32)
    times = tl.full((LANES,), float("-inf"), tl.float32)
    for base in range(0, VOCAB, LANES):
        token = base + lanes
        inside = token < VOCAB
        in_runs = (token >= text_from) & (token < NO_TIMESTAMPS)
        in_runs |= (token >= times_from) & (token < times_to)
        allowed = (tl.load(earliest + token, inside, 0) <= count) & (in_runs | (is_timed == 0))
        allowed = tl.where(is_silent, token == END, allowed)
        x = tl.load(logits + token, inside & allowed, float("-inf")).to(tl.float32)
        tl.store(logits + token, x, inside)
        texts = tl.maximum(texts, tl.where(token < FIRST, x, float("-inf")))
        times = tl.maximum(times, tl.where(token < FIRST, float("-inf"), x))
    peak = tl.max(times)
    if (is_timed == 0) | (peak == float("-inf")):
        return
    tl.debug_barrier()  # other threads have written what each now reads
    totals = tl.zeros((LANES,), tl.float32)
    for base in range(FIRST, VOCAB, LANES):
        x = tl.load(logits + base + lanes, base + lanes < VOCAB, float("-inf")).to(tl.float32)
        totals += tl.exp(x - peak)
    if peak + tl.log(tl.sum(totals)) > tl.max(texts):
        for base in range(0, FIRST, LANES):
            tl.store(logits + base + lanes, float("-inf"), base + lanes < FIRST)
