// What a format of weights is to the ops that multiply by them.
#pragma once

#include "formats/panels.h"
#include "op.h"

// Some rows of activations, as a format has encoded them, or else as floats.
struct Rows {
  const uint8_t* first;
  int64_t stride;
  int count;

  template <class T>
  INLINE const T* row(int r) const {
    return reinterpret_cast<const T*>(first + r * stride);
  }
  Rows from(int r) const { return {row<uint8_t>(r), stride, count - r}; }
};

// Adds the products of input `i` of each row of floats.
template <int Height>
INLINE void add_row(PanelRow (&sums)[Height], Rows rows, int i, PanelRow weights) {
  UNROLL for (int r = 0; r < Height; ++r) {
    const Vec input = splat(rows.row<float>(r)[i]);
    sums[r] = {fma(input, weights.low, sums[r].low), fma(input, weights.high, sums[r].high)};
  }
}

constexpr int kStreamAhead = 4096;  // bytes in all planes, for a product bound by memory

// Asks for weights before they are needed, at a steady rate.
struct Prefetch {
  const uint8_t* at;
  int64_t pace;

  // So many bytes of each plane.
  template <int Bytes, int Count = 1>
  INLINE void step(int64_t gap = 0) {
    constexpr int kLines = Count * ceil_div(Bytes, kCacheLine);
    UNROLL for (int i = 0; i < kLines; ++i) {
      __builtin_prefetch(at + i % Count * gap + i / Count * kCacheLine);
    }
    at += pace;
  }
};

struct Format {
  explicit Format(const Arguments& args)
      : panels{args["weight"], args["planes"]},
        headers(args["headers"]),
        inputs(args["inputs"]),
        depth(args["depth"]),
        group(args["group"]),
        order(args["order"]) {
    panels.rows /= panels.count;
  }
  virtual ~Format() = default;

  Planes panels;
  Matrix<const uint8_t> headers;  // by panel: its scales, if the format keeps them apart
  int inputs;
  int depth, group;      // a column's weights, padding included; and how many share a scale
  const int32_t* order;  // the input that each of those multiplies, or -1; null if in plain order

  virtual int panel_count() const { return panels.rows; }
  // Writes one row of activations in the form that `multiply` takes, if that is not floats.
  virtual void encode(uint8_t*, const float*) const {}
  // Each sum is added up in one fixed order, whatever the other rows.
  virtual void multiply(PanelRow* sums, Rows rows, int panel) const = 0;
  // One output's weights: a row of an embedding table.
  virtual void widen(float* out, int output) const = 0;

 protected:
  int input_of(int i) const { return order ? order[i] : i < inputs ? i : -1; }

  // Returns the inputs of `count` weights from `first` on: within `x`, or else copied to `spare`.
  const float* gather(float* spare, const float* x, int first, int count) const {
    if (!order && first + count <= inputs) return x + first;
    for (int i = 0; i < count; ++i) spare[i] = input_of(first + i) < 0 ? 0 : x[input_of(first + i)];
    return spare;
  }
};

// Cuts the rows into tiles of even heights, and calls `body` with each one's first row and height.
template <int MostRows, class Body>
INLINE void for_tiles(int rows, Body body) {
  if (rows <= MostRows) return with_constant<MostRows>(rows, [&](auto n) { body(0, n); });
  const int tiles = ceil_div(rows, MostRows), height = rows / tiles, taller = rows % tiles;
  for (int i = 0, first = 0; i < tiles; first += height + (i++ < taller)) {
    with_constant<MostRows>(height + (i < taller), [&](auto n) { body(first, n); });
  }
}

// `Own` has `tile`, for as many rows as fit the registers, whose loop has a turn for every `kTurn`
// weights of a column; and `weight`, which gives a single one.
template <class Own>
struct Tiled : Format {
  using Format::Format;

  void multiply(PanelRow* sums, Rows rows, int panel) const override {
    // A lone tile is bound by memory, and prefetches just ahead of itself. Several share the
    // prefetching of the next panel, so that memory is busy during all of them.
    const int tiles = ceil_div(rows.count, Own::kTileRows), share = int(panels.stride) / tiles;
    Prefetch ahead{panels[panel] + (tiles == 1 ? kStreamAhead / panels.count : panels.stride),
                   share / (depth / Own::kTurn)};
    for_tiles<Own::kTileRows>(rows.count, [&](int first, auto height) {
      own().template tile<height()>(sums + first, rows.from(first), panel, ahead);
      ahead.at += share;
    });
  }

  void widen(float* out, int output) const final {
    for (int i = 0; i < depth; ++i) {
      if (input_of(i) >= 0) out[input_of(i)] = own().weight(output / kPanel, i, output % kPanel);
    }
  }

 private:
  const Own& own() const { return static_cast<const Own&>(*this); }
};

using FormatFactory = std::unique_ptr<Format> (*)(const Arguments&);

inline std::map<std::string, FormatFactory>& format_factories() {
  static std::map<std::string, FormatFactory> factories;
  return factories;
}

inline std::unique_ptr<Format> make_format(const Arguments& args) {
  return format_factories().at(args["format"].type)(args);
}

// A static one of these makes a format known by the name that packing.py gives it.
template <class Own>
struct FormatName {
  explicit FormatName(const char* name) {
    format_factories()[name] = [](const Arguments& args) -> std::unique_ptr<Format> {
      return std::make_unique<Own>(args);
    };
  }
};
