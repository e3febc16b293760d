// Integer weights, by activations that are rounded to int8 with a scale for every 32 of a row.
//
// A block's sum is an exact integer. An output is one chain of FMAs over its blocks.
#include "formats/codes.h"
#include "formats/format.h"

namespace {

struct Block {
  int8_t codes[kBlock];
  float scale;
  int32_t start;  // minus the sum of the codes; without zeros, times the weights' offset
};

// What each group of a panel has in the header: a row of fp16 scales, and one of int8 zeros.
enum Header { kNothing, kScales, kScalesAndZeros };

// A panel's header is a row of fp32 scales, by which those of the groups are multiplied, and then
// the groups' parts.
template <class Codes, Header kHeader>
struct Integers : Tiled<Integers<Codes, kHeader>> {
  using Tiled<Integers>::Tiled;
  static constexpr int kTileRows = kRegisters == 32 ? 6 : 4, kTurn = kBlock;
  using Weights = typename Codes::Block;
  static constexpr int kHeaderBytes = kHeader == kNothing ? 0 : (1 + kHeader) * kPanel;

  void encode(uint8_t* out, const float* x) const override {
    Block* block = reinterpret_cast<Block*>(out);
    for (int i = 0; i < this->depth; i += kBlock) {
      float spare[kBlock];
      *block++ = rounded(this->gather(spare, x, i, kBlock));
    }
  }

  INLINE static Block rounded(const float* x) {
    Block block;
    int32_t sum = 0;
    block.scale = round_block(block.codes, x, peak_of(x, kBlock));
    ROLLED for (int i = 0; i < kBlock; ++i) sum += block.codes[i];
    block.start = -sum * (kHeader == kScalesAndZeros ? 1 : Codes::kOffset);
    return block;
  }

  template <int Height>
  NOINLINE void tile(PanelRow* out, Rows rows, int number, Prefetch ahead) const {
    PanelRow sums[Height] = {};
    Weights at{this->panels[number], this->panels.gap()};
    const uint8_t* header = this->headers[number] + sizeof(PanelRow);
    for (int block = 0, blocks = this->depth / kBlock; block < blocks; header += kHeaderBytes) {
      for (int i = 0; i < kHeaderBytes; i += kCacheLine)
        __builtin_prefetch(header + i + kStreamAhead / 4);
      for (int end = block + this->group / kBlock; block < end;
           ++block, at.first += Weights::kBytes) {
        ahead.step<Weights::kBytes, Weights::kPlanes>(at.gap);
        add_block(sums, rows, block, header, at);
      }
    }
    const PanelRow scales = decode_at<float>(this->headers[number]);
    UNROLL for (int r = 0; r < Height; ++r) {
      out[r] = {sums[r].low * scales.low, sums[r].high * scales.high};
    }
  }

  template <int Height>
  INLINE static void add_block(PanelRow (&sums)[Height], Rows rows, int block,
                               const uint8_t* header, Weights codes) {
    auto start = [&](int r, int half) {
      const Ints own = Ints{} + rows.row<Block>(r)[block].start;
      return kHeader == kScalesAndZeros ? own * (zeros(header, half) + Codes::kOffset) : own;
    };
    Ints low[Height] = {}, high[Height] = {};
    if constexpr (!Codes::kAddsPairs) {
      UNROLL for (int r = 0; r < Height; ++r) low[r] = start(r, 0), high[r] = start(r, 1);
    }
    UNROLL for (int quad = 0; quad < kBlock / 4; ++quad) {
      const Codes lows(codes, quad, 0), highs(codes, quad, 1);
      UNROLL for (int r = 0; r < Height; ++r) {
        const Ints inputs = load_inputs(rows.row<Block>(r)[block].codes + 4 * quad);
        low[r] = in_register(lows.add(low[r], inputs));
        high[r] = in_register(highs.add(high[r], inputs));
      }
    }
    const PanelRow own = scales(header);
    UNROLL for (int r = 0; r < Height; ++r) {
      if constexpr (Codes::kAddsPairs) {
        low[r] = add_pairs((Words)low[r]) + start(r, 0);
        high[r] = add_pairs((Words)high[r]) + start(r, 1);
      }
      const Vec scale = splat(rows.row<Block>(r)[block].scale);
      sums[r].low = fma(to_float(low[r]), scale * own.low, sums[r].low);
      sums[r].high = fma(to_float(high[r]), scale * own.high, sums[r].high);
    }
  }

  float weight(int number, int i, int column) const {
    const uint8_t* outer = this->headers[number];
    const uint8_t* header = outer + sizeof(PanelRow) + i / this->group * kHeaderBytes;
    const Weights block{this->panels[number] + i / kBlock * Weights::kBytes, this->panels.gap()};
    int code = Codes::code(block, i % kBlock, column);
    if (kHeader == kScalesAndZeros) code -= zeros(header, column / kLanes)[column % kLanes];
    return code * (scales(header)[column] * decode_at<float>(outer)[column]);
  }

  INLINE static PanelRow scales(const uint8_t* header) {
    return kHeader == kNothing ? PanelRow{splat(1), splat(1)} : decode_at<Half>(header);
  }

  INLINE static Ints zeros(const uint8_t* header, int half) {
    return load_bytes(header + 2 * kPanel + half * kLanes);
  }
};

const FormatName<Integers<Int8Codes, kNothing>> int8_format("int8");
const FormatName<Integers<Int8Codes, kScales>> int8_scales_format("int8 with scales");
const FormatName<Integers<Int8Codes, kScalesAndZeros>> int8_zeros_format("int8 with zeros");
const FormatName<Integers<Int4Codes, kScales>> int4_scales_format("int4 with scales");
const FormatName<Integers<Int4Codes, kScalesAndZeros>> int4_zeros_format("int4 with zeros");

}  // namespace
