// Weights in a block format, by activations that are rounded to int8.
//
// Where the scales are integers, activations have a scale for each span, whose sum is an exact
// integer. Otherwise they have one for each block, and a span's sum is one chain of FMAs. An output
// is one chain over its spans.
#include "fixed_point.h"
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

  INLINE void next() {
    at += kBytes;
    Prefetch{at + kStreamAhead / kPlanes, 0}.step<kBytes, kPlanes>(gap);
  }
};

// The same, once unpacked.
template <int kDigits>
struct PlainQuads {
  using Block = Bits[kDigits][kBlock / 4][2];
  const Block* at;

  INLINE Bits operator()(int quad, int digit, int half) const { return (*at)[digit][quad][half]; }
  INLINE void next() { ++at; }
};

// Packed quads that leave a plain copy as they are read.
template <class Packed>
struct CopiedQuads {
  Packed packed;
  typename PlainQuads<Packed::kDigits>::Block* copy;

  INLINE Bits operator()(int quad, int digit, int half) const {
    return (*copy)[digit][quad][half] = packed(quad, digit, half);
  }
  INLINE void next() { packed.next(), ++copy; }
};

template <class Type>
struct Blocks : Format {
  using Packed = PackedQuads<Type>;
  using Plain = PlainQuads<Packed::kDigits>;
  static constexpr bool kIsWhole = Type::kHasIntegerScales;
  using Sum = std::conditional_t<kIsWhole, Ints, Vec>;
  static constexpr int kGroups = Type::kGroups, kGroupQuads = kBlock / 4 / kGroups;
  static constexpr int kDigits = Packed::kDigits;
  // So many quads' products fit 16 bits, once the offset is taken away. Until then they may wrap.
  static constexpr int kRunQuads = !kHasDot && Type::kBits == 5 && !Type::kOffset ? 4 : kGroupQuads;
  static constexpr int kTileRows = kRegisters == 32 ? 6 : 4;

  // A block of one row of activations.
  struct Inputs {
    int8_t codes[kBlock];
    float scale;
    int32_t extras[(!!Type::kOffset + Type::kHasMinimums) * kGroups];

    // Minus the weights' offset times the sum of a group's codes. Sums of 16 bits have two.
    INLINE int32_t start(int group) const { return extras[group]; }
    // What multiplies a minimum: a float, or the sums of this block's codes and the next one's.
    INLINE int32_t* sums() { return std::end(extras) - kGroups; }
    INLINE const int32_t* sums() const { return std::end(extras) - kGroups; }
  };

  int span_blocks = group / kBlock, blocks = depth / kBlock;

  using Format::Format;

  void encode(uint8_t* out, const float* x) const override {
    for (int first = 0; first < depth; first += group) {
      Inputs* own = reinterpret_cast<Inputs*>(out) + first / kBlock;
      const int size = std::min(group, depth - first);
      float spare[kSpanBlocks * kBlock];
      const float* span = gather(spare, x, first, size);
      const float peak = kIsWhole ? peak_of(span, size) : 0;
      for (int b = 0; b < size / kBlock; ++b, span += kBlock) {
        own[b].scale = round_block(own[b].codes, span, kIsWhole ? peak : peak_of(span, kBlock));
        UNROLL for (int g = 0; g < kGroups; ++g) add_extras(own, b, g);
      }
    }
  }

  void multiply(PanelRow* sums, Rows rows, int panel) const override {
    std::fill_n(sums, rows.count, PanelRow{});
    for_spans(panel, [&](int first, int count, const Type& span, Packed codes) INLINED {
      auto tile = [&](int row, auto height, auto quads) INLINED {
        const uint8_t* x = rows.row<uint8_t>(row) + first * sizeof(Inputs);
        add<height()>(sums + row, x, rows.stride, span, quads, count);
      };
      if (rows.count <= kTileRows) {
        return with_constant<kTileRows>(rows.count, [&](auto height) { tile(0, height, codes); });
      }
      typename Plain::Block plain[kSpanBlocks];
      tile(0, std::integral_constant<int, kTileRows>{}, CopiedQuads<Packed>{codes, plain});
      for (int row = kTileRows; row < rows.count; row += kTileRows) {
        with_constant<kTileRows>(rows.count - row,
                                 [&](auto height) { tile(row, height, Plain{plain}); });
      }
    });
  }

  void widen(float* out, int output) const override {
    const int column = output % kPanel;
    for_spans(output / kPanel, [&](int first, int count, const Type& span, Packed codes) {
      for (int b = 0; b < count; ++b, codes.next()) {
        UNROLL for (int quad = 0; quad < kBlock / 4; ++quad) {
          const uint32_t four = codes.codes(quad, column / kLanes)[column % kLanes];
          const auto [scale, minimum] =
              span.levels(b * kGroups + quad / kGroupQuads, column, Type::kHasMinimums);
          ROLLED for (int i = 0; i < 4; ++i) {
            const int input = input_of((first + b) * kBlock + 4 * quad + i);
            if (input >= 0)
              out[input] = (int(four >> 8 * i & 255) - Type::kOffset) * scale - minimum;
          }
        }
      }
    });
  }

 private:
  INLINE static void add_extras(Inputs* span, int block, int group) {
    Inputs& own = span[block];
    uint32_t pairs = 0;  // the sums of each quad's first two codes and last two, each plus 128
    ROLLED for (int quad = 0; quad < kGroupQuads; ++quad) {
      const uint32_t four =
          read_as<uint32_t>(own.codes + 4 * (group * kGroupQuads + quad)) ^ 0x80808080;
      pairs += (four & 0x00ff00ff) + (four >> 8 & 0x00ff00ff);
    }
    const int low = int(pairs & 0xffff) - 256 * kGroupQuads;
    const int high = int(pairs >> 16) - 256 * kGroupQuads, sum = low + high;
    auto start = [](int part) { return uint32_t(-Packed::kOffset * part); };
    if (Type::kOffset) {
      own.extras[group] = kHasDot ? start(sum) : (start(low) & 0xffff) | start(high) << 16;
    }
    if (Type::kHasMinimums && kIsWhole) {
      *own.sums() = sum & 0xffff;
      if (block % 2) *span[block - 1].sums() |= uint32_t(sum) << 16;
    } else if (Type::kHasMinimums) {
      const float scaled = sum * own.scale;
      own.sums()[group] = read_as<int32_t>(&scaled);
    }
  }

  // Calls `body` with each span's first block, its number of blocks, its scales and its codes.
  template <class Body>
  INLINE void for_spans(int panel, Body body) const {
    const uint8_t* header = headers[panel] + Type::kLeadBytes;
    for (int first = 0; first < blocks; first += span_blocks, header += Type::kSpanBytes) {
      const int count = std::min(span_blocks, blocks - first);
      UNROLL for (int i = 0; i < Type::kSpanBytes; i += kCacheLine) {
        __builtin_prefetch(header + 3 * Type::kSpanBytes + i);
      }
      const Type span(headers[panel], header, count);
      body(first, count, span, Packed{panels[panel] + first * Packed::kBytes, panels.gap()});
    }
  }

  // One block of a tile's rows.
  template <int Height>
  struct Tile {
    RowStarts<Height> starts;

    INLINE Tile(const uint8_t* x, int64_t stride, int block)
        : starts(reinterpret_cast<const int16_t*>(x + block * sizeof(Inputs)), stride / 2) {}
    INLINE const Inputs& operator[](int r) const {
      return *reinterpret_cast<const Inputs*>(starts[r]);
    }
  };

  // Adds the products of one span.
  template <int Height, class Quads>
  NOINLINE static void add(PanelRow* out, const uint8_t* x, int64_t stride, const Type& span,
                           Quads codes, int count) {
    Sum sums[Height][2], minimums[Height][2];
    UNROLL for (int r = 0; r < Height; ++r) sums[r][0] = sums[r][1] = Sum{};
    ROLLED for (int b = 0; b < count; ++b, codes.next()) {
      add_block(sums, Tile<Height>(x, stride, b), codes, span.scales + b * kGroups);
    }
    UNROLL for (int r = 0; r < Height; ++r) minimums[r][0] = minimums[r][1] = Sum{};
    ROLLED for (int b = 0; Type::kHasMinimums && b < count; b += kIsWhole ? 2 : 1) {
      add_minimums(minimums, Tile<Height>(x, stride, b),
                   span.minimums + (kIsWhole ? b / 2 : b * kGroups));
    }
    const Tile<Height> rows(x, stride, 0);
    UNROLL for (int r = 0; r < Height; ++r) {
      auto total = [&](int half, Vec super, Vec super_minimum, Vec before) INLINED {
        const Vec own = __builtin_convertvector(sums[r][half], Vec);
        const Vec least = __builtin_convertvector(minimums[r][half], Vec);
        if (!kIsWhole) return fma(own, super, Type::kHasMinimums ? before - least : before);
        const Vec scaled =
            Type::kHasMinimums ? fma(least, -super_minimum, own * super) : own * super;
        return fma(scaled, splat(rows[r].scale), before);
      };
      out[r] = {total(0, span.super.low, span.super_minimum.low, out[r].low),
                total(1, span.super.high, span.super_minimum.high, out[r].high)};
    }
  }

  template <int Height>
  INLINE static void add_minimums(Sum (&sums)[Height][2], const Tile<Height>& rows,
                                  const Sum (*minimums)[2]) {
    UNROLL for (int i = 0; i < 2 * Height; ++i) {
      UNROLL for (int g = 0; g < kGroups; ++g) {
        Sum& sum = sums[i / 2][i % 2];
        const int32_t* own = rows[i / 2].sums() + g;
        if constexpr (kIsWhole) {
          sum = dot_pairs(sum, minimums[g][i % 2], *own);
        } else {
          sum = fma(minimums[g][i % 2], splat(read_as<float>(own)), sum);
        }
      }
    }
  }

  template <int Height, class Quads>
  INLINE static void add_block(Sum (&sums)[Height][2], const Tile<Height>& rows, const Quads& codes,
                               const Sum (*scales)[2]) {
    constexpr int kRuns = kGroupQuads / kRunQuads * kDigits;  // in a group
    [[maybe_unused]] Ints whole[Height][2];
    UNROLL for (int step = 0; step < kGroups * kRuns; ++step) {
      const int run = step % kRuns, digit = run % kDigits;
      Ints own[Height][2];
      add_run(own, rows, codes, step / kDigits * kRunQuads, digit);
      UNROLL for (int i = 0; i < 2 * Height; ++i) {
        const int r = i / 2, half = i % 2;
        const Sum scale = scales[step / kRuns][half];
        Ints sum = own[r][half];
        if constexpr (kIsWhole) {
          sum = kHasDot ? sum * scale : add_pairs((Words)sum, (Words)scale);
          sums[r][half] = in_register(sums[r][half] + sum);
        } else {
          if (!kHasDot) sum = add_pairs((Words)sum, (Words{} + 1) << 4 * digit);
          whole[r][half] = run ? whole[r][half] + sum : sum;
          if (run < kRuns - 1) continue;
          sums[r][half] = fma(to_float(whole[r][half]), scale * rows[r].scale, sums[r][half]);
        }
      }
    }
  }

  // The sums of one digit's products in a run of quads.
  template <int Height, class Quads>
  INLINE static void add_run(Ints (&sums)[Height][2], const Tile<Height>& rows, const Quads& codes,
                             int first, int digit) {
    using Wrapping = uint16_t __attribute__((vector_size(sizeof(Ints))));
    const bool has_start = Packed::kOffset && digit == kDigits - 1;
    UNROLL for (int quad = first; quad < first + kRunQuads; ++quad) {
      const Ints held[] = {in_register((Ints)codes(quad, digit, 0)),
                           in_register((Ints)codes(quad, digit, 1))};
      UNROLL for (int r = 0; r < Height; ++r) {
        const Ints inputs = load_inputs(rows[r].codes + 4 * quad);
        const Ints start = Ints{} + (has_start ? rows[r].start(first / kGroupQuads) : 0);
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
