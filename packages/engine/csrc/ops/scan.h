// What the ops with a recurrent state share: the walk over a step's tokens that states.py
// describes.
#pragma once

#include <vector>

#include "ops/state_tile.h"
#include "vec_math.h"

// See states.py.
enum ScanColumn { kLive, kSource, kReplayed, kRow, kCount, kDraftRow, kDrafts, kStops };
constexpr int kResumed = 1, kFirstCheckpoint = 2, kStateLanes = 6;
constexpr int kCheckpoints = kStateLanes - kFirstCheckpoint;

// An input that the update needs, and so one that a draft logs.
struct Logged : Matrix<const float> {
  int place;  // in a row of the log
};

// One token of a scan: a row of the step, or else a draft that is replayed from the log.
struct ScanToken {
  static constexpr int kAhead = 4;  // rows; they lie too far apart for the CPU to fetch unasked

  int row;          // -1 if it is replayed, and then it has no output
  bool has_ahead;   // whether the row `kAhead` further on is its sequence's too
  PagedFloats log;  // the next three are for a replay
  int log_offset;
  float* spare;  // room for a row of the log

  // Returns these columns of its row.
  template <class T>
  INLINE T* of(const Matrix<T>& x, int first, int count) const {
    for (int i = 0; has_ahead && i < count; i += kLineFloats) {
      __builtin_prefetch(x[row + kAhead] + first + i, !std::is_const_v<T>);
    }
    return x[row] + first;
  }

  INLINE const float* of(const Logged& x, int first, int count) const {
    if (row >= 0) return of<const float>(x, first, count);
    log.read(spare + x.place + first, log_offset + x.place + first, count);
    return spare + x.place + first;
  }

  // Returns a narrow tile's columns of its row.
  template <class Input>
  INLINE Strip strip(const Input& x, const NarrowTile& tile) const {
    return Strip::from(of(x, tile.first, tile.width), tile.width);
  }
};

// A scan whose state has `depth` floats for each column of `out`. Columns are independent, so a
// task takes some tiles of one entry, each through all of the entry's tokens.
//
// Several tasks may replay the same part of the log. So a second launch, with `writes_log`, logs
// the new drafts.
template <int Width>
struct ScanOp : Op {
  using Op::Op;
  using Tile = StateTile<Width>;
  Matrix<float> out = args["out"];
  int depth = args["depth"], head_size = args["head_size"];

  // Folds one token into a tile, and writes the tile's columns of its output.
  virtual void step(const Tile& tile, const ScanToken& token, float* scratch) const = 0;

  int tasks(int rows) const final { return writes_log_ ? rows : rows * parts_; }

  // A copy of a tile, two lists of grains, `depth` floats for `step`, and a row of the log.
  size_t scratch_size() const final { return grains_ * (kGrain + 4) + depth + log_size_; }

  void run(Task& task) const final {
    if (writes_log_) return write_log(scans_[task.index]);
    const int32_t* scan = scans_[task.index / parts_];
    const int part = task.index % parts_, end = scan[kCount] ? tiles_ * (part + 1) / parts_ : 0;
    for (int tile = tiles_ * part / parts_; tile < end; ++tile) scan_tile(scan, tile, task.scratch);
  }

 protected:
  int passes = 1;  // that `step` makes over a tile's rows

  // For the initializers of members: gives an input the next place in the log.
  Logged logged(const char* name) {
    const Matrix<const float> x = args[name];
    return logged_.emplace_back(Logged{x, std::exchange(log_size_, log_size_ + x.columns)});
  }

 private:
  Matrix<float> memory_ = args["memory"];
  Matrix<const int32_t> pages_ = args["pages"], scans_ = args["scans"];
  int offset_ = args["offset"], log_offset_ = args["log_offset"], log_stride_ = args["log_stride"];
  int writes_log_ = args["writes_log"];
  int tiles_per_head_ = ceil_div(head_size, Width), grains_ = ceil_div(depth * Width, kGrain);
  int tiles_ = out.columns / head_size * tiles_per_head_;
  int parts_ = std::min(tiles_, 8 * int(args["threads"]));
  std::vector<Logged> logged_;
  int log_size_ = 0;

  PagedFloats state(int row) const { return {memory_, pages_[row]}; }

  void scan_tile(const int32_t* scan, int number, float* scratch) const {
    float** grains = reinterpret_cast<float**>(scratch + grains_ * kGrain);
    float* for_step = scratch + grains_ * (kGrain + 4);
    const int head = number / tiles_per_head_, column = number % tiles_per_head_ * Width;
    Tile tile{head, head * head_size + column, std::min(Width, head_size - column), depth, grains};
    const PagedFloats live = state(scan[kLive]);
    const int start = offset_ + tile.first * depth, size = depth * Width;
    auto use_scratch = [&] {
      for (int i = 0; i < grains_; ++i) grains[i] = scratch + i * kGrain;
    };

    // Tiles of whole grains are updated where they lie, so a decode reads and writes each once.
    const bool in_place = head_size % Width == 0 && size % kGrain == 0;
    in_place ? live.list_grains(grains, start, size) : use_scratch();
    if (scan[kSource] < 0) {
      tile.clear();
    } else if (!in_place || scan[kSource] != scan[kLive]) {
      tile.read(state(scan[kSource]), offset_);
    } else if (number + 1 < tiles_) {
      live.list_grains(grains + grains_, start + size, size);
      const int tokens = scan[kReplayed] + scan[kCount] + scan[kDrafts];
      tile.ahead = {grains + grains_, grains + 2 * grains_, tokens * passes};
    }

    ScanToken token{-1, false, live, log_offset_, for_step + depth};
    for (int i = -scan[kReplayed], taken = 1; i < scan[kCount]; ++i, ++taken) {
      token.row = i < 0 ? -1 : scan[kRow] + i;
      token.has_ahead = i >= 0 && i + ScanToken::kAhead < scan[kCount];
      step(tile, token, for_step);
      if (i < 0) token.log_offset += log_stride_;
      for (int lane = 0; lane < kCheckpoints; ++lane) {
        if (scan[kStops + lane] != taken) continue;
        tile.write(state(scan[kLive] + kFirstCheckpoint + lane), offset_);
      }
    }

    if (!in_place) {
      tile.write(live, offset_);
    } else if (scan[kDrafts]) {
      use_scratch();
      live.read(scratch, start, size);
    }
    for (int i = 0; i < scan[kDrafts]; ++i) {
      token.row = scan[kDraftRow] + i;
      step(tile, token, for_step);
    }
  }

  void write_log(const int32_t* scan) const {
    for (int i = 0; scan[kCount] && i < scan[kDrafts]; ++i) {
      for (const Logged& x : logged_) {
        const int first = log_offset_ + i * log_stride_ + x.place;
        state(scan[kLive]).write(x[scan[kDraftRow] + i], first, x.columns);
      }
    }
  }
};
