"""The bytes of a panel in a block format, as csrc/formats/block_types.h reads them."""

import torch
from torch import Tensor
from torch.nn import functional

from llm_engine.backends.cpu.formats import PanelFormat, as_bytes
from llm_engine.backends.quantized import BLOCK, SUPER_BLOCK, Coding, Quantized

_ENCODED_BLOCK_BYTES = BLOCK + 20  # at most
_SIGNED = Coding.Q4_0, Coding.Q5_0, Coding.Q8_0, Coding.Q6_K, Coding.MIXED
_K_TYPES = Coding.Q4_K, Coding.Q5_K, Coding.Q6_K
_PAIRED = [0, 2, 1, 3, 4, 6, 5, 7]  # so that one mask leaves neighbours in the halves of a word


class BlockPanels(PanelFormat):
    """A block format, in as many bits as its files take. It multiplies activations in int8."""

    headers: list[Tensor]

    def __init__(self, weight: Quantized) -> None:
        self._weight, self._coding = weight.map(lambda t: t.flatten(0, -2)), weight.coding
        self.name, self.order = weight.coding.value, weight.order
        self.depth = weight.codes.shape[-1]
        self.group = weight.super_group if weight.coding in _K_TYPES else SUPER_BLOCK
        self.planes = 4 if weight.coding.bits == 8 else weight.coding.bits
        self.row_bytes, self.headers = self.depth // BLOCK * _ENCODED_BLOCK_BYTES, []

    def panels(self, outputs: Tensor) -> Tensor:
        (count, *_), bits, rows = outputs.shape, self._coding.bits, outputs.flatten()
        own = self._weight.map(lambda t: t.index_select(0, rows).unflatten(0, (count, -1)))
        self.headers.append(self._header(own))
        codes = own.codes.view(torch.uint8)
        if self._coding in _SIGNED:
            codes += 1 << bits - 1
        # [quad, panel, block, column], with four inputs in each
        quads = codes.view(torch.int32).unflatten(2, (-1, BLOCK // 4)).permute(3, 0, 2, 1)
        vectors = _bit_fields(quads.contiguous(), bits).unflatten(0, (-1, self.planes))
        return as_bytes(vectors.permute(2, 1, 3, 0, 4))

    def _header(self, own: Quantized) -> Tensor:
        """Returns [panels, bytes], given tensors of [panels, columns, groups]."""
        scales = own.scales.mT
        if self._coding in _K_TYPES:
            return self._super_blocks(own)
        if self._coding is Coding.MXFP4:
            return as_bytes((scales.view(torch.int32) >> 23).to(torch.uint8))
        if self._coding is Coding.NVFP4:
            assert own.super_scales is not None
            paired = scales.to(torch.float8_e4m3fn).view(torch.uint8).unflatten(2, (2, -1)).mT
            return torch.cat([as_bytes(own.super_scales), as_bytes(paired)], dim=1)
        if self._coding is Coding.MIXED:
            assert own.minimums is not None
            return as_bytes(torch.stack([scales, own.minimums.mT], dim=2))
        return as_bytes(scales.half())

    def _super_blocks(self, own: Quantized) -> Tensor:
        def by_span(values: Tensor) -> Tensor:
            """Returns bytes of [panels, spans, columns, groups], padded to whole super-blocks."""
            groups = self.group // own.group
            spans = functional.pad(values.to(torch.int8), (0, -values.shape[2] % groups))
            room = SUPER_BLOCK // own.group - groups
            return functional.pad(spans.unflatten(2, (-1, groups)), (0, room)).transpose(1, 2)

        supers = [t.mT.half() for t in (own.super_scales, own.super_minimums) if t is not None]
        if own.minimums is None:
            groups = by_span(own.scales).contiguous().view(torch.int32).mT
        else:
            words = torch.cat([by_span(own.scales), by_span(own.minimums)[..., _PAIRED]], dim=3)
            fields = words.contiguous().view(torch.int32).movedim(3, 0)
            groups = _bit_fields(fields.contiguous(), 6).movedim(0, 2)
        return torch.cat([as_bytes(part, 2) for part in (*supers, groups)], dim=2).flatten(1)


def _bit_fields(fields: Tensor, bits: int) -> Tensor:
    """Packs int32 [fields, ...], whose bytes have so many bits each, into its first vectors.

    The first fields stay where they are. The others fill the bits that those leave, in order.
    """
    count, spare = len(fields) * bits // 8, 8 - bits
    for number in range(count, len(fields)):
        first = (number - count) * bits
        for vector in range(first // spare, (first + bits - 1) // spare + 1):
            low, high = max(vector * spare - first, 0), min((vector + 1) * spare - first, bits)
            piece = fields[number]
            if high - low < bits:
                piece = piece & ((1 << high) - (1 << low)) * 0x01010101
            fields[vector].add_(piece, alpha=1 << bits + first - vector * spare)
    return fields[:count]
