// The C interface that native.py calls.
#include "pool.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#define EXPORT extern "C" __attribute__((visibility("default")))

// The instruction sets that this machine can run, best first. Ask the portable library.
EXPORT const char* instruction_sets() {
#if defined(__x86_64__)
  unsigned a, b, c, d;
  bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  if (f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                  __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
    return avx512 ? "avx512 avx2 portable" : "avx2 portable";
  }
#endif
  return "portable";
}

EXPORT int vector_lanes() { return kLanes; }

EXPORT Pool* pool_new(int threads) { return new Pool(threads); }
EXPORT void pool_delete(Pool* pool) { delete pool; }
EXPORT uint64_t pool_submit(Pool* pool, const Graph* graph) { return pool->submit(*graph); }
EXPORT void pool_wait(Pool* pool, uint64_t ticket) { pool->wait(ticket); }

EXPORT Graph* graph_new() { return new Graph; }
EXPORT void graph_delete(Graph* graph) { delete graph; }

// Returns null, or what is wrong with the arguments.
EXPORT const char* graph_add(Graph* graph, const char* name, int most_rows, const int32_t* rows,
                             const Argument* arguments, int count) {
  static thread_local std::string message;
  try {
    graph->push_back({op_factories().at(name)({arguments, count}), most_rows, rows});
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}
