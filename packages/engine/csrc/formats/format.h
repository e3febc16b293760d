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
};

// Asks for weights before they are needed, at a steady rate.
struct Prefetch {
  const uint8_t* at;
  int64_t pace;

  template <int Bytes>
  INLINE void step() {
    UNROLL for (int line = 0; line < Bytes; line += kCacheLine) __builtin_prefetch(at + line);
    at += pace;
  }
};

struct Format {
  explicit Format(const Arguments& args)
      : panels(args["weight"]),
        inputs(args["inputs"]),
        depth(args["depth"]),
        group(args["group"]),
        order(args["order"]) {}
  virtual ~Format() = default;

  Matrix<const uint8_t> panels;
  int inputs;
  int depth, group;      // a column's weights, padding included; and how many share a scale
  const int32_t* order;  // the input that each of those multiplies, or -1; null if in plain order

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

// Cuts the rows into tiles that fit the registers. `Own` has `tile`, whose loop has a turn for
// every `kTurn` weights of a column, and `weight`, which gives a single one.
template <class Own>
struct Tiled : Format {
  using Format::Format;
  static constexpr int kStreamAhead = 2048;

  void multiply(PanelRow* sums, Rows rows, int panel) const final {
    const int tiles = ceil_div(rows.count, Own::kTileRows), turns = depth / Own::kTurn;
    // A lone tile is bound by memory, and prefetches just ahead of itself. Several share the
    // prefetching of the next panel, so that memory is busy during all of them.
    Prefetch ahead{panels[panel] + (tiles == 1 ? kStreamAhead : panels.stride),
                   panels.stride / (turns * tiles)};
    for (int i = 0; i < tiles; ++i, ahead.at += panels.stride / tiles) {
      const int first = rows.count * i / tiles, height = rows.count * (i + 1) / tiles - first;
      const Rows part{rows.row<uint8_t>(first), rows.stride, height};
      with_constant<Own::kTileRows>(height, [&](auto n) {
        own().template tile<decltype(n)::value>(sums + first, part, panels[panel], ahead);
      });
    }
  }

  void widen(float* out, int output) const final {
    for (int i = 0; i < depth; ++i) {
      if (input_of(i) >= 0)
        out[input_of(i)] = own().weight(panels[output / kPanel], i, output % kPanel);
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
