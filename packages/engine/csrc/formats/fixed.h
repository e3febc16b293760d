// Weights of up to 12 bits, by activations that are rounded to int16 with a scale for each group.
//
// A group's sum is an exact integer. An output is one chain of FMAs over its groups.
#pragma once

#include "fixed_point.h"
#include "formats/format.h"

constexpr int kFixedGroup = 256;

// The codes of a panel come in turns of eight inputs. `unpack` gives `use` each of a turn's pairs
// of inputs, as two vectors of [column][2]. Planes are `gap` bytes apart.

// Four inputs are a vector of 16-bit words from each plane, with a code in their top 12 bits. The
// fourth vector's codes are a mix of all three, which the packer sets with the bits that are left.
struct Codes12 {
  static constexpr int kPlanes = 3, kTurnBytes = 2 * sizeof(Ints);  // of each plane
  static constexpr bool kHasGroupScales = true;

  template <class Use>
  INLINE static void unpack(const uint8_t* turn, int64_t gap, Use use) {
    using Unsigned = uint16_t __attribute__((vector_size(sizeof(Ints))));
    auto top = [](Unsigned words) { return (Ints)((Words)words >> 4); };
    auto half = [&](int pair, const uint8_t* at) INLINED {
      const auto a = read_as<Unsigned>(at), b = read_as<Unsigned>(at + gap);
      use(pair, top(a), top(b));
      const auto c = read_as<Unsigned>(at + 2 * gap);
      use(pair + 1, top(c), top(a << 12 ^ b << 8 ^ c << 4));
    };
    half(0, turn);
    half(2, turn + sizeof(Ints));
  }
};

// A pair of inputs is a vector of words from one plane. Its low bytes are the first columns.
struct Codes8 {
  static constexpr int kPlanes = 4, kTurnBytes = sizeof(Ints);
  static constexpr bool kHasGroupScales = false;

  template <class Use>
  INLINE static void unpack(const uint8_t* turn, int64_t gap, Use use) {
    UNROLL for (int pair = 0; pair < 4; ++pair) {
      const Bits both = read_as<Bits>(turn + pair * gap);
      use(pair, (Ints)((Words)(both << 8) >> 8), (Ints)((Words)both >> 8));
    }
  }
};

// Any of the others, once unpacked.
struct Codes16 {
  static constexpr int kTurnBytes = 8 * sizeof(Ints);

  template <class Use>
  INLINE static void unpack(const uint8_t* turn, int64_t, Use use) {
    UNROLL for (int pair = 0; pair < 4; ++pair) {
      const uint8_t* at = turn + 2 * pair * sizeof(Ints);
      use(pair, read_as<Ints>(at), read_as<Ints>(at + sizeof(Ints)));
    }
  }
};

// A panel's header is rows of fp32 scales: one for each group, or one for all.
// A row of activations is `depth` codes, and then the scale of each group.
template <class Codes>
struct Fixed : Format {
  using Format::Format;
  // A tile's accumulators fill three quarters of the registers, or half if it also unpacks.
  static constexpr int kTileRows = kRegisters * 3 / 8, kFewRows = kRegisters / 4;
  static constexpr int kTurn = 8, kGroupBytes = kFixedGroup / kTurn * Codes::kTurnBytes;
  // The sizes of a group's activations add up to no more, and those of weights are below 2048.
  static constexpr float kMostTotal = 1 << 20;

  // One group of a panel.
  struct Group {
    int first, size;  // in inputs
    const uint8_t *scales, *turns;

    const uint8_t* turn(int input) const { return turns + input / kTurn * Codes::kTurnBytes; }
  };

  void encode(uint8_t* out, const float* x) const override {
    int16_t* codes = reinterpret_cast<int16_t*>(out);
    float* scales = reinterpret_cast<float*>(codes + depth);
    for (int first = 0; first < depth; first += kFixedGroup) {
      const int size = std::min(kFixedGroup, depth - first);
      float spare[kFixedGroup];
      const float* own = gather(spare, x, first, size);
      Vec peaks{}, totals{};
      for (int i = 0; i < size; i += 2 * kLanes) {
        const Vec a = abs(load(own + i)), b = abs(load(own + i + kLanes));
        peaks = max(peaks, max(a, b));
        totals += a + b;
      }
      const float scale = *scales++ = fixed_scale(max_lanes(peaks), sum_lanes(totals), kMostTotal);
      store_rounded(codes + first, own, size, 1 / scale);
    }
  }

  void multiply(PanelRow* sums, Rows rows, int panel) const override {
    std::fill_n(sums, rows.count, PanelRow{});
    for (int first = 0; first < depth; first += kFixedGroup) {
      const Group own = group_at(panel, first);
      if (rows.count > 2 * kFewRows) {
        add_many(sums, rows, own);
      } else {
        add_tiles<kFewRows, Codes>(sums, rows, own, own.turns);
      }
    }
  }

  void widen(float* out, int output) const override {
    const int column = output % kPanel;
    for (int i = 0; i < inputs; i += kTurn) {
      const Group own = group_at(output / kPanel, i / kFixedGroup * kFixedGroup);
      const float scale = read_as<float>(own.scales + column * sizeof(float));
      auto put = [&](int pair, Ints low, Ints high) {
        const Words codes = (Words)(column < kLanes ? low : high);
        for (int j = 0, input = i + 2 * pair; j < 2 && input < inputs; ++j, ++input) {
          out[input] = codes[column % kLanes * 2 + j] * scale;
        }
      };
      Codes::unpack(own.turn(i - own.first), panels.gap(), put);
    }
  }

 protected:
  Group group_at(int panel, int first) const {
    const int number = first / kFixedGroup;
    return {first, std::min(kFixedGroup, depth - first),
            headers[panel] + (Codes::kHasGroupScales ? number : 0) * sizeof(PanelRow),
            panels[panel] + number * kGroupBytes};
  }

  // Unpacks the group once for all tiles.
  void add_many(PanelRow* sums, const Rows& rows, const Group& own) const {
    Ints plain[kFixedGroup];
    for (int i = 0; i < own.size; i += kTurn) {
      auto put = [&](int pair, Ints low, Ints high)
                     INLINED { plain[i + 2 * pair] = low, plain[i + 2 * pair + 1] = high; };
      Codes::unpack(own.turn(i), panels.gap(), put);
    }
    add_tiles<kTileRows, Codes16>(sums, rows, own, reinterpret_cast<const uint8_t*>(plain));
  }

  // The tiles share the prefetching of a later group, so that memory is busy during all of them.
  template <int MostRows, class Source>
  INLINE void add_tiles(PanelRow* sums, const Rows& rows, const Group& own,
                        const uint8_t* turns) const {
    const int tiles = ceil_div(rows.count, MostRows);
    Prefetch ahead{own.turns + kStreamAhead / Codes::kPlanes + (tiles > 1 ? kGroupBytes : 0),
                   tiles > 1 ? ceil_div(Codes::kTurnBytes, tiles) : Codes::kTurnBytes};
    __builtin_prefetch(own.scales + 4 * sizeof(PanelRow));
    __builtin_prefetch(own.scales + 4 * sizeof(PanelRow) + sizeof(Vec));
    for_tiles<MostRows>(rows.count, [&](int first, auto height) {
      add<height(), Source>(sums + first, rows.row<int16_t>(first), rows.stride / 2, own, turns,
                            ahead);
      ahead.at += ahead.pace * (own.size / kTurn);
    });
  }

  template <int Height, class Source>
  NOINLINE void add(PanelRow* out, const int16_t* rows, int64_t stride, const Group& own,
                    const uint8_t* turn, Prefetch ahead) const {
    Ints sums[Height][2] = {};
    const int16_t* x = rows + own.first;
    const int64_t gap = panels.gap();
    ROLLED for (const int16_t* end = x + own.size; x < end; x += kTurn) {
      ahead.step<Codes::kTurnBytes, Codes::kPlanes>(gap);
      const RowStarts<Height> starts(x, stride);
      Source::unpack(turn, gap, [&](int pair, Ints low, Ints high) INLINED {
        add_pair_products(sums, starts, pair, {low, high});
      });
      turn += Source::kTurnBytes;
    }
    const PanelRow scales = decode_at<float>(own.scales);
    UNROLL for (int r = 0; r < Height; ++r) {
      add_scaled(out[r], sums[r][0], sums[r][1], scales, scale_of(rows + r * stride, own));
    }
  }

  INLINE float scale_of(const int16_t* row, const Group& own) const {
    return read_as<float>(row + depth + own.first / kFixedGroup * 2);
  }

  // The only step that rounds, which AMX shares.
  INLINE static void add_scaled(PanelRow& out, Ints low, Ints high, PanelRow scales, float scale) {
    out = {fma(to_float(low), scale * scales.low, out.low),
           fma(to_float(high), scale * scales.high, out.high)};
  }
};
