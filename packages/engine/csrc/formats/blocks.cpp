// Weights in a block format, by activations that are rounded to int8 with a scale for every 32.
//
// A group's sum is an exact integer. An output is one chain of FMAs over the blocks of each span,
// and one over the spans.
#include "formats/block_types.h"
#include "formats/format.h"

namespace {

// The codes of a block come in quads: four inputs of each column, as two vectors of [column][4].
template <class Type>
struct PackedQuads {
  static constexpr int kPlanes = Type::kBits == 8 ? 4 : Type::kBits;
  static constexpr int kBytes = 2 * sizeof(Bits) * Type::kBits / kPlanes;  // of a block in each
  // Two products of 8-bit codes do not fit 16 bits, so those are taken as two digits of 4 bits.
  static constexpr int kDigits = Type::kBits == 8 && !kHasDot ? 2 : 1;
  // What the last digit is too large by. Arm's products take signed bytes.
  static constexpr int kOffset = kDigits == 2                   ? 8
                                 : Type::kBits == 8 && kHasSdot ? 0
                                                                : Type::kOffset;

  const uint8_t* at;
  int64_t gap;

  INLINE Bits codes(int quad, int half) const {
    const Bits own = bit_field<Type::kBits>(quad, [&](int v) INLINED {
      return read_as<Bits>(at + v % kPlanes * gap + (v / kPlanes * 2 + half) * sizeof(Bits));
    });
    return Type::kIsE2m1 ? from_e2m1(own) : own;
  }

  INLINE Bits operator()(int quad, int digit, int half) const {
    const Bits own = codes(quad, half);
    if (kDigits == 2) return own >> 4 * digit & 0x0f0f0f0f;
    return kOffset == Type::kOffset ? own : own ^ 0x80808080;
  }

  INLINE void next() { at += kBytes; }
};

// The same, once unpacked.
template <int kDigits>
struct PlainQuads {
  using Block = Bits[kDigits][kBlock / 4][2];
  const Block* at;

  INLINE Bits operator()(int quad, int digit, int half) const { return (*at)[digit][quad][half]; }
  INLINE void next() { ++at; }
};

template <class Type>
struct Blocks : Format {
  using Packed = PackedQuads<Type>;
  using Plain = PlainQuads<Packed::kDigits>;
  using Scales = typename Type::Scales;
  static constexpr int kGroups = Type::kGroups, kGroupQuads = kBlock / 4 / kGroups;
  static constexpr int kDigits = Packed::kDigits;
  // So many quads' products fit 16 bits, once the offset is taken away. Until then they may wrap.
  static constexpr int kRunQuads = !kHasDot && Type::kBits == 5 && !Type::kOffset ? 4 : kGroupQuads;
  static constexpr int kTileRows = kRegisters == 32 ? 6 : 4, kFewRows = 4;

  // A block of one row of activations. With 16-bit sums, a start is two of those.
  struct Inputs {
    int8_t codes[kBlock];
    float scale;
    int32_t extras[(!!Type::kOffset + Type::kHasOffsets) * kGroups];

    // Minus the weights' offset times the sum of a group's codes.
    INLINE int32_t start(int group) const { return extras[group]; }
    INLINE float sum(int group) const { return read_as<float>(std::end(extras) - kGroups + group); }
  };

  int span_blocks, blocks = depth / kBlock;

  explicit Blocks(const Arguments& args) : Format(args), span_blocks(group / kBlock) {}

  void encode(uint8_t* out, const float* x) const override {
    Inputs* own = reinterpret_cast<Inputs*>(out);
    for (int i = 0; i < depth; i += kBlock, ++own) {
      float spare[kBlock];
      own->scale = round_block(own->codes, gather(spare, x, i, kBlock));
      for (int g = 0; g < kGroups; ++g) {
        uint32_t pairs = 0;  // the sums of each quad's first two and last two, each plus 128
        for (int quad = g * kGroupQuads; quad < (g + 1) * kGroupQuads; ++quad) {
          const uint32_t four = read_as<uint32_t>(own->codes + 4 * quad) ^ 0x80808080;
          pairs += (four & 0x00ff00ff) + (four >> 8 & 0x00ff00ff);
        }
        const int low = int(pairs & 0xffff) - 256 * kGroupQuads;
        const int high = int(pairs >> 16) - 256 * kGroupQuads;
        auto start = [](int sum) { return uint32_t(-Packed::kOffset * sum); };
        if (Type::kOffset) {
          own->extras[g] = kHasDot ? start(low + high) : (start(low) & 0xffff) | start(high) << 16;
        }
        const float sum = (low + high) * own->scale;
        if (Type::kHasOffsets) std::memcpy(std::end(own->extras) - kGroups + g, &sum, sizeof sum);
      }
    }
  }

  void multiply(PanelRow* sums, Rows rows, int panel) const override {
    std::fill_n(sums, rows.count, PanelRow{});
    const int tiles = rows.count > kFewRows ? ceil_div(rows.count, kTileRows) : 1;
    for_spans(panel, [&](int first, int count, const Scales& scales, Packed codes) INLINED {
      // The tiles share the prefetching of a later span, so that memory is busy during all of them.
      Prefetch ahead{codes.at + kStreamAhead / Packed::kPlanes, ceil_div(Packed::kBytes, tiles)};
      const Rows own{rows.first + first * sizeof(Inputs), rows.stride, rows.count};
      if (rows.count <= kFewRows) {
        return with_constant<kFewRows>(rows.count, [&](auto height) {
          add<height()>(sums, own.first, own.stride, scales, codes, count, ahead);
        });
      }
      typename Plain::Block plain[kSpanBlocks];
      unpack(plain, codes, count);
      for_tiles<kTileRows>(rows.count, [&](int row, auto height) {
        add<height()>(sums + row, own.row<uint8_t>(row), own.stride, scales, Plain{plain}, count,
                      ahead);
        ahead.at += ahead.pace * count;
      });
    });
  }

  void widen(float* out, int output) const override {
    const int column = output % kPanel, half = column / kLanes, lane = column % kLanes;
    for_spans(output / kPanel, [&](int first, int count, const Scales& scales, Packed codes) {
      for (int b = 0; b < count; ++b, codes.next()) {
        uint32_t quads[kBlock / 4];
        UNROLL for (int q = 0; q < kBlock / 4; ++q) quads[q] = codes.codes(q, half)[lane];
        for (int i = 0; i < kBlock; ++i) {
          const int input = input_of((first + b) * kBlock + i);
          const int g = (b * kBlock + i) * kGroups / kBlock;
          float scale = scales.scales[g][half][lane];
          if constexpr (Type::kHasIntegerScales) scale = int16_t(scales.scales[g][half][lane]);
          const int code = int(quads[i / 4] >> i % 4 * 8 & 255) - Type::kOffset;
          const float offset = Type::kHasOffsets ? scales.offsets[g][column] : 0;
          if (input >= 0) out[input] = code * (scale * scales.super[column]) + offset;
        }
      }
    });
  }

 private:
  // Calls `body` with each span's first block, its number of blocks, its scales and its codes.
  template <class Body>
  INLINE void for_spans(int panel, Body body) const {
    const uint8_t* header = headers[panel] + Type::kLeadBytes;
    for (int first = 0; first < blocks; first += span_blocks, header += Type::kSpanBytes) {
      const int count = std::min(span_blocks, blocks - first);
      UNROLL for (int i = 0; i < Type::kSpanBytes; i += kCacheLine) {
        __builtin_prefetch(header + 3 * Type::kSpanBytes + i);
      }
      Scales scales;
      Type::read(scales, headers[panel], header, count);
      body(first, count, scales, Packed{panels[panel] + first * Packed::kBytes, panels.gap()});
    }
  }

  INLINE static void unpack(typename Plain::Block* out, Packed codes, int count) {
    ROLLED for (int b = 0; b < count; ++b, codes.next()) {
      UNROLL for (int i = 0; i < 2 * kBlock / 4; ++i) {
        UNROLL for (int digit = 0; digit < kDigits; ++digit) {
          out[b][digit][i / 2][i % 2] = codes(i / 2, digit, i % 2);
        }
      }
    }
  }

  // Adds the products of one span.
  template <int Height, class Quads>
  NOINLINE void add(PanelRow* out, const uint8_t* x, int64_t stride, const Scales& scales,
                    Quads codes, int count, Prefetch ahead) const {
    const int64_t gap = panels.gap();
    const Inputs* rows[Height];
    auto aim = [&](int block) INLINED {
      const uint8_t* at = x + block * sizeof(Inputs);
      UNROLL for (int r = 0; r < Height; ++r, at += stride) {
        asm("" : "+r"(at));  // or the compiler would keep every row's every offset in a register
        rows[r] = reinterpret_cast<const Inputs*>(at);
      }
    };
    Vec sums[Height][2] = {};
    ROLLED for (int b = 0; b < count; ++b, codes.next()) {
      ahead.step<Packed::kBytes, Packed::kPlanes>(gap);
      aim(b);
      add_block(sums, rows, codes, scales.scales + b * kGroups);
    }
    PanelRow totals[Height];
    UNROLL for (int r = 0; r < Height; ++r) {
      totals[r] = {fma(sums[r][0], scales.super.low, out[r].low),
                   fma(sums[r][1], scales.super.high, out[r].high)};
    }
    ROLLED for (int b = 0; Type::kHasOffsets && b < count; ++b) {
      aim(b);
      UNROLL for (int g = 0; g < kGroups; ++g) {
        const PanelRow offsets = scales.offsets[b * kGroups + g];
        UNROLL for (int r = 0; r < Height; ++r) {
          const Vec sum = splat(rows[r]->sum(g));
          totals[r] = {fma(sum, offsets.low, totals[r].low),
                       fma(sum, offsets.high, totals[r].high)};
        }
      }
    }
    UNROLL for (int r = 0; r < Height; ++r) out[r] = totals[r];
  }

  template <int Height, class Quads, class Scale>
  INLINE static void add_block(Vec (&sums)[Height][2], const Inputs* const (&rows)[Height],
                               const Quads& codes, const Scale (*scales)[2]) {
    constexpr int kRuns = kGroupQuads / kRunQuads * kDigits;  // in a group
    Ints whole[Height][2];
    Vec scaled[Height][2];
    UNROLL for (int step = 0; step < kGroups * kRuns; ++step) {
      const int g = step / kRuns, run = step % kRuns, digit = run % kDigits;
      Ints own[Height][2];
      add_run(own, rows, codes, step / kDigits * kRunQuads, digit);
      UNROLL for (int i = 0; i < 2 * Height; ++i) {
        const int r = i / 2, half = i % 2;
        const Scale scale = scales[g][half];
        Ints sum = own[r][half];
        if constexpr (Type::kHasIntegerScales) {
          sum = kHasDot ? sum * scale : add_pairs((Words)sum, (Words)scale);
          whole[r][half] = step ? whole[r][half] + sum : sum;
          scaled[r][half] = to_float(whole[r][half]);
        } else {
          if (!kHasDot) sum = add_pairs((Words)sum, (Words{} + 1) << 4 * digit);
          whole[r][half] = run ? whole[r][half] + sum : sum;
          if (run < kRuns - 1) continue;
          const Vec total = to_float(whole[r][half]);
          scaled[r][half] = g ? fma(total, scale, scaled[r][half]) : total * scale;
        }
        if (step < kGroups * kRuns - 1) continue;
        sums[r][half] = fma(scaled[r][half], splat(rows[r]->scale), sums[r][half]);
      }
    }
  }

  // The sums of one digit's products in a run of quads.
  template <int Height, class Quads>
  INLINE static void add_run(Ints (&sums)[Height][2], const Inputs* const (&rows)[Height],
                             const Quads& codes, int first, int digit) {
    using Wrapping = uint16_t __attribute__((vector_size(sizeof(Ints))));
    const bool has_start = Packed::kOffset && digit == kDigits - 1;
    UNROLL for (int quad = first; quad < first + kRunQuads; ++quad) {
      const Ints held[] = {in_register((Ints)codes(quad, digit, 0)),
                           in_register((Ints)codes(quad, digit, 1))};
      UNROLL for (int r = 0; r < Height; ++r) {
        const Ints inputs = load_inputs(rows[r]->codes + 4 * quad);
        const Ints start = Ints{} + (has_start ? rows[r]->start(first / kGroupQuads) : 0);
        UNROLL for (int half = 0; half < 2; ++half) {
          const Ints sum = quad == first ? start : sums[r][half];
          sums[r][half] = in_register(
              kHasDot ? dot(sum, (Bits)held[half], inputs)
                      : (Ints)((Wrapping)sum + (Wrapping)pair_products((Bits)held[half], inputs)));
        }
      }
    }
  }
};

const FormatName<Blocks<Mxfp4>> mxfp4_format("mxfp4");
const FormatName<Blocks<Nvfp4>> nvfp4_format("nvfp4");
const FormatName<Blocks<HalfScaled<8>>> q8_0_format("q8_0");
const FormatName<Blocks<HalfScaled<4>>> q4_0_format("q4_0");
const FormatName<Blocks<HalfScaled<5>>> q5_0_format("q5_0");
const FormatName<Blocks<WithMinimums<4>>> q4_k_format("q4_k");
const FormatName<Blocks<WithMinimums<5>>> q5_k_format("q5_k");
const FormatName<Blocks<Q6K>> q6_k_format("q6_k");
const FormatName<Blocks<MixedTypes>> mixed_format("mixed");

}  // namespace
