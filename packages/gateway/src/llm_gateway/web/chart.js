// A line chart of the last two minutes, with the newest values, or those under the pointer.

import { fromTemplate } from "./dom.js";

const SPAN_SECONDS = 120;
const GAP_SECONDS = 5; // no line is drawn across a longer time without a scrape

export class Chart {
  element = fromTemplate("chart").firstElementChild;
  #plot = this.element.querySelector("svg");
  #panel;
  #series;
  #points = []; // each has a time, and a value for each series
  #pointer = null; // how far across the plot it is, from 0 to 100

  constructor(panel) {
    this.#panel = panel;
    this.element.querySelector("h2").textContent = panel.title;
    this.element.querySelector(".hint").textContent = panel.hint;
    this.#series = Object.keys(panel.series).map((name, i) => this.#addSeries(name, i));
    this.#plot.addEventListener("pointermove", (event) => {
      const { left, width } = this.#plot.getBoundingClientRect();
      this.#pointer = (100 * (event.clientX - left)) / width;
      this.#showValues();
    });
    this.#plot.addEventListener("pointerleave", () => {
      this.#pointer = null;
      this.#showValues();
    });
  }

  /** `metrics` is null if the scrape failed. */
  add(metrics, time) {
    const values = Object.values(this.#panel.series).map((read) => (metrics ? read(metrics) : NaN));
    this.#points = this.#points.filter((point) => time - point.time <= SPAN_SECONDS);
    this.#points.push({ time, values });
    this.#draw();
    this.#showValues();
  }

  #addSeries(name, index) {
    const parts = fromTemplate("series");
    const [legend, area, line] = parts.querySelectorAll("div, path");
    for (const part of [legend, area, line]) part.classList.add(`series-${index}`);
    legend.querySelector("dt").textContent = name;
    this.element.querySelector("dl").append(legend);
    // The first series matters most, so it lies on top where lines coincide.
    this.#plot.querySelector(".grid").after(area, line);
    return { value: legend.querySelector("dd"), area, line };
  }

  #draw() {
    const { least, format } = this.#panel;
    const known = this.#points.flatMap((point) => point.values).filter(Number.isFinite);
    const top = roundUp(Math.max(least, ...known));
    const [topLabel, middleLabel] = this.element.querySelector(".y-axis").children;
    topLabel.textContent = format(top);
    middleLabel.textContent = format(top / 2);
    this.#series.forEach(({ area, line }, index) => {
      const place = (point) => [this.#x(point), 100 * (1 - point.values[index] / top)];
      const runs = this.#runs(index).map((run) => run.map(place));
      // "h0" makes a dot of a lone point.
      line.setAttribute("d", runs.map((run) => `M${run.join(" ")}h0`).join(""));
      area.setAttribute("d", runs.map((run) => `M${run.join(" ")}V100H${run[0][0]}z`).join(""));
    });
  }

  /** The unbroken stretches of one series. */
  #runs(index) {
    const runs = [];
    let previous = -Infinity;
    for (const point of this.#points) {
      const isKnown = Number.isFinite(point.values[index]);
      if (isKnown && point.time - previous > GAP_SECONDS) runs.push([]);
      if (isKnown) runs.at(-1).push(point);
      previous = isKnown ? point.time : -Infinity;
    }
    return runs;
  }

  #showValues() {
    if (!this.#points.length) return;
    const distance = (point) => Math.abs(this.#x(point) - (this.#pointer ?? 100));
    const shown = this.#points.reduce((a, b) => (distance(a) < distance(b) ? a : b));
    const cursor = this.#pointer === null ? "" : `M${this.#x(shown)} 0V100`;
    this.#plot.querySelector(".cursor").setAttribute("d", cursor);
    this.#series.forEach(({ value }, index) => {
      value.textContent = this.#panel.format(shown.values[index]);
    });
  }

  #x(point) {
    return 100 * (1 - (this.#points.at(-1).time - point.time) / SPAN_SECONDS);
  }
}

/** To a round number whose half is round too. */
function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * ([1, 2, 4, 6, 8].find((step) => step * unit >= value) ?? 10);
}
