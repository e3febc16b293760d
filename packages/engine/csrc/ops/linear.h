// A linear layer's tasks: each is one panel, for one block of rows.
#pragma once

#include "ops/product.h"

template <class Weight>
struct Linear : Product<Weight> {
  using Product<Weight>::Product;

  int tasks(int rows) const override { return ceil_div(rows, kBlockRows) * this->panels.rows; }

  void run(Task& task) const override {
    const int panel = task.index % this->panels.rows, block = task.index / this->panels.rows;
    const int blocks = ceil_div(task.rows, kBlockRows), matrix = panel / this->width;
    const int begin = task.rows * block / blocks, rows = task.rows * (block + 1) / blocks - begin;
    PanelRow* sums = reinterpret_cast<PanelRow*>(task.scratch);
    add_up(sums, this->x[begin] + matrix * (this->x.columns / this->count), begin, rows, panel);
    if (task.commit()) {
      this->finish(sums, this->out[begin] + matrix * this->outputs, rows, panel % this->width);
    }
  }

  virtual void add_up(PanelRow* sums, const float* first_row, int, int rows, int panel) const {
    this->multiply(sums, first_row, rows, panel);
  }
};
