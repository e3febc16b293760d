// Polls the gateway's metrics while the page is in view, and feeds the charts.

import { now } from "./api.js";
import { Chart } from "./chart.js";
import { pause } from "./dom.js";
import { Recent } from "./metrics.js";
import { PANELS, WINDOW_SECONDS } from "./panels.js";

const POLL_SECONDS = 1;
const TIMEOUT_SECONDS = 5;

export async function watch(container, status) {
  const charts = PANELS.map((panel) => new Chart(panel));
  container.append(...charts.map((chart) => chart.element));
  const recent = new Recent(WINDOW_SECONDS);
  for (;;) {
    const text = await scrape().catch(() => null);
    const time = now();
    const metrics = text === null ? null : recent;
    metrics?.add(text, time);
    for (const chart of charts) chart.add(metrics, time);
    const [state, words] = health(metrics);
    status.dataset.state = state;
    // A screen reader speaks at every change, even one to the same text.
    if (status.textContent !== words) status.textContent = words;
    await pause(POLL_SECONDS);
  }
}

async function scrape() {
  const signal = AbortSignal.timeout(TIMEOUT_SECONDS * 1000);
  const response = await fetch("metrics", { cache: "no-store", signal });
  return response.ok ? response.text() : null;
}

function health(metrics) {
  if (!metrics) return ["bad", "Gateway unreachable"];
  const ready = metrics.total("throughline_workers", { state: "ready" });
  if (!ready) return ["poor", "No worker ready"];
  return ["good", `${ready} ${ready === 1 ? "worker" : "workers"} ready`];
}
