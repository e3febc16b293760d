// Says what a step does to each sequence's recurrent state.
#include "ops/scan.h"

namespace {

struct PlanScans : RowOp {
  using RowOp::RowOp;
  Matrix<int32_t> scans = args["scans"];
  int32_t* scanned = args["scanned"];
  Matrix<const int32_t> stops = args["stops"];
  const int32_t *slots = args["slots"], *starts = args["starts"], *ends = args["ends"];
  const int32_t *computed = args["computed"], *drafted = args["drafted"];
  const int32_t* draft_entries = args["draft_entries"];

  void run_row(int entry) const override {
    int32_t* scan = scans[entry];
    std::fill_n(scan, scans.columns, 0);
    const int slot = slots[entry], count = starts[entry + 1] - starts[entry];
    if (count <= 0 || count != ends[entry]) return;  // a draft ends further on than its one token
    const int after = computed[slot] + count, before = std::exchange(scanned[slot], after);
    scan[kLive] = slot * kStateLanes;
    scan[kSource] = before ? scan[kLive] + (before == stops[slot][kResumed] ? kResumed : 0) : -1;
    scan[kReplayed] = computed[slot] - before;
    scan[kRow] = starts[entry];
    scan[kCount] = count;
    scan[kDraftRow] = drafted[slot] ? starts[draft_entries[slot]] : 0;
    scan[kDrafts] = drafted[slot];
    for (int lane = 0; lane < kCheckpoints; ++lane) {
      const int stop = stops[slot][kFirstCheckpoint + lane];
      scan[kStops + lane] = before < stop && stop <= after ? stop - before : 0;
    }
  }
};

const Registration plan_scans_op("plan_scans", make_op<PlanScans>);

}  // namespace
