// Multiplying a block of rows by one panel of weights: what linear layers and experts share.
#pragma once

#include "formats/format.h"
#include "vec_math.h"

// A block of rows stays in the second-level cache while the panels pass by.
constexpr int kBlockRows = 96;

// See parameters.py.
enum Activation {
  kNone,
  kGeluTanh,
  kGatedSilu,
  kSilu,
  kGatedGelu,
  kGelu,
  kSquaredRelu,
  kGatedClamped,
  kRelu,
  kGatedExactGelu
};

struct Product : Op {
  using Op::Op;
  std::unique_ptr<Format> format = make_format(args);
  Matrix<float> out = args["out"];
  Matrix<const float> x = args["x"];
  Matrix<const uint8_t> encoded = args["encoded"];  // null if the format takes `x` as it is
  const float* bias = args["bias"];                 // in the panels' order of columns; may be null
  int activation = args["activation"], count = args["count"];
  int outputs = args["outputs"], row_bytes = args["row_bytes"];

  int panels = format->panel_count();  // of `count` matrices, one after the other
  int width = panels / count;
  // Such a panel holds a vector of gates and its vector of values.
  bool is_gated = activation == kGatedSilu || activation == kGatedGelu ||
                  activation == kGatedClamped || activation == kGatedExactGelu;

  static constexpr int kSums = kBlockRows * kPanel;

  size_t scratch_size() const override { return kSums; }
  bool revocable() const override { return true; }

  Rows rows_of(int begin, int rows, int part) const {
    if (encoded.data) return {encoded[begin] + part * row_bytes, encoded.stride, rows};
    const float* first = x[begin] + part * (x.columns / count);
    return {reinterpret_cast<const uint8_t*>(first), x.stride * int64_t{sizeof(float)}, rows};
  }

  // Fetches the lines that `finish` will write, while their sums are computed.
  void claim(const float* row, int rows, int panel) const {
    for (int r = 0; r < rows; ++r, row += out.stride) {
      __builtin_prefetch(row + panel * (is_gated ? kLanes : kPanel), 1, 2);
      if (!is_gated) __builtin_prefetch(row + panel * kPanel + kLanes, 1, 2);
    }
  }

  // `row` is the first's outputs of this matrix, and `panel` is counted within the matrix.
  void finish(const PanelRow* sums, float* row, int rows, int panel, int matrix = 0) const {
    auto with_both = [&](auto activate, auto value) {
      finish_with(activate, value, sums, row, rows, panel, matrix);
    };
    auto with = [&](auto activate) { with_both(activate, [](Vec sum) { return sum; }); };
    if (activation == kNone) return with([](Vec sum) { return sum; });
    if (activation == kRelu) return with([](Vec sum) { return max(Vec{}, sum); });
    if (activation == kGelu || activation == kGatedExactGelu)
      return with([](Vec sum) { return gelu(sum); });
    if (activation == kSquaredRelu) return with([](Vec sum) { return squared_relu(sum); });
    if (activation == kSilu || activation == kGatedSilu)
      return with([](Vec sum) { return silu(sum); });
    if (activation == kGatedClamped)
      return with_both([](Vec sum) { return clamped_gate(sum); },
                       [](Vec sum) { return clamped_value(sum); });
    with([](Vec sum) { return gelu_tanh(sum); });
  }

 private:
  template <class Activate, class Value>
  NOINLINE void finish_with(Activate activate, Value value, const PanelRow* sums, float* row,
                            int rows, int panel, int matrix) const {
    const PanelRow offsets = bias ? decode(bias + (matrix * width + panel) * kPanel) : PanelRow{};
    const int first = panel * (is_gated ? kLanes : kPanel), left = outputs - first;
    const int64_t stride = out.stride;
    auto each_row = [&](auto put) INLINED {
      for (int r = 0; r < rows; ++r) {
        put(row + r * stride + first, sums[r].low + offsets.low, sums[r].high + offsets.high);
      }
    };
    auto each_kind = [&](int columns) INLINED {
      if (is_gated) {
        each_row([&](float* to, Vec low, Vec high)
                     INLINED { store_some(to, columns, activate(low) * value(high)); });
      } else {
        each_row([&](float* to, Vec low, Vec high) INLINED {
          store_some(to, columns, activate(low));
          store_some(to + kLanes, columns - kLanes, activate(high));
        });
      }
    };
    left >= kPanel ? each_kind(kPanel) : each_kind(left);
  }
};
