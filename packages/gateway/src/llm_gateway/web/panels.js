// What is charted. Each series is a function of the recent scrapes.

import { duration, number, percent } from "./format.js";
import { sum } from "./metrics.js";

export const WINDOW_SECONDS = 10;

const WINDOW = `over ${WINDOW_SECONDS} s`;
const KV_USE = "vllm:kv_cache_usage_perc";

const workers = (state) => (m) => m.total("throughline_workers", { state });
const requests = (outcome) => (m) => m.rate("throughline_requests_total", { outcome });
const percentiles = (name) => ({
  p50: (m) => m.quantile(name, 0.5),
  p90: (m) => m.quantile(name, 0.9),
  p99: (m) => m.quantile(name, 0.99),
});

// `least` is the lowest top of the axis, so that an idle gateway's noise is not magnified.
export const PANELS = [
  {
    title: "Tokens a second",
    hint: WINDOW,
    format: number,
    least: 10,
    series: {
      generated: (m) => m.rate("vllm:generation_tokens_total"),
      prompt: (m) => m.rate("vllm:prompt_tokens_total"),
    },
  },
  {
    title: "Requests a second",
    hint: WINDOW,
    format: number,
    least: 1,
    series: {
      goodput: (m) => m.rate("throughline_goodput_requests_total"),
      served: requests("served"),
      refused: requests("refused"),
      failed: requests("failed"),
    },
  },
  {
    title: "Time to first token",
    hint: WINDOW,
    format: duration,
    least: 0.01,
    series: percentiles("vllm:time_to_first_token_seconds"),
  },
  {
    title: "Inter-token latency",
    hint: WINDOW,
    format: duration,
    least: 0.01,
    series: percentiles("vllm:inter_token_latency_seconds"),
  },
  {
    title: "Queue",
    hint: "requests",
    format: number,
    least: 4,
    series: {
      running: (m) => m.total("vllm:num_requests_running"),
      waiting: (m) => m.total("vllm:num_requests_waiting"),
    },
  },
  {
    title: "KV cache use",
    hint: "of each worker's pool",
    format: percent,
    least: 0.1,
    series: {
      mean: (m) => sum(m.values(KV_USE)) / m.values(KV_USE).length,
      fullest: (m) => Math.max(...m.values(KV_USE)),
    },
  },
  {
    title: "Prefix cache hits",
    hint: WINDOW,
    format: percent,
    least: 1,
    series: {
      "of prompt tokens": (m) =>
        m.rate("vllm:prefix_cache_hits_total") / m.rate("vllm:prefix_cache_queries_total"),
    },
  },
  {
    title: "Workers",
    hint: "",
    format: number,
    least: 2,
    series: { ready: workers("ready"), draining: workers("draining"), down: workers("down") },
  },
];
