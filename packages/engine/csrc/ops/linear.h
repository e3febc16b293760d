// A linear layer's tasks: each is one panel, for one block of rows.
#pragma once

#include "ops/product.h"

struct Linear : Product {
  using Product::Product;
  int few_rows = args["few_rows"];  // each thread encodes so many for itself, which saves a wait

  int tasks(int rows) const override { return ceil_div(rows, kBlockRows) * panels; }
  size_t scratch_size() const override { return kSums + few_rows * row_bytes / sizeof(float); }

  Planes stream() const override { return format->panels; }

  void run(Task& task) const override {
    const int panel = task.index % panels, block = task.index / panels;
    const int blocks = ceil_div(task.rows, kBlockRows), matrix = count > 1 ? panel / width : 0;
    auto edge = [&](int number) {
      return blocks > 1 ? task.rows * number / blocks : task.rows * number;
    };
    const int begin = edge(block), rows = edge(block + 1) - begin, own = panel - matrix * width;
    float* first = out[begin] + matrix * outputs;
    claim(first, rows, own);
    PanelRow* sums = reinterpret_cast<PanelRow*>(task.scratch);
    add_up(sums, task.rows > few_rows ? rows_of(begin, rows, matrix) : own_rows(task), begin,
           panel);
    if (task.commit()) finish(sums, first, rows, own);
  }

  virtual void add_up(PanelRow* sums, Rows rows, int, int panel) const {
    format->multiply(sums, rows, panel);
  }

 private:
  Rows own_rows(Task& task) const {
    uint8_t* own = reinterpret_cast<uint8_t*>(task.scratch + kSums);
    for (int r = 0; task.is_first && r < task.rows; ++r) format->encode(own + r * row_bytes, x[r]);
    return {own, row_bytes, task.rows};
  }
};
