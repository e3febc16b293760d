// Reads Prometheus's text format, and works out rates and percentiles as PromQL does.

const SAMPLE = /^([\w:]+)(\{.*\})? (\S+)/;
const LABEL = /(\w+)="((?:[^"\\]|\\.)*)"/g;
const COUNTER = /_(total|bucket)$/;

/** The samples of a scrape, by series. */
function parse(text) {
  const samples = new Map();
  for (const line of text.split("\n")) {
    const [, name, braces = "", value] = SAMPLE.exec(line) ?? [];
    if (!name) continue;
    const labels = Object.fromEntries([...braces.matchAll(LABEL)].map((match) => match.slice(1)));
    samples.set(name + braces, { name, labels, value: Number(value) });
  }
  return samples;
}

export function sum(values) {
  return values.reduce((total, value) => total + value, 0);
}

/** The scrapes of the last few seconds. What they cannot tell is NaN. */
export class Recent {
  #seconds;
  #scrapes = [];

  constructor(seconds) {
    this.#seconds = seconds;
  }

  add(text, time) {
    const samples = parse(text);
    // A counter that fell means a restart, and no difference across one means anything.
    const fell = ([series, { name, value }]) =>
      COUNTER.test(name) && samples.get(series)?.value < value;
    if ([...(this.#scrapes.at(-1)?.samples ?? [])].some(fell)) this.#scrapes = [];
    this.#scrapes = this.#scrapes.filter((scrape) => time - scrape.time <= this.#seconds);
    this.#scrapes.push({ samples, time });
  }

  /** The newest value of each series that has these labels. */
  values(name, labels) {
    return this.#select(name, labels).map(([, sample]) => sample.value);
  }

  total(name, labels) {
    return sum(this.values(name, labels));
  }

  rate(name, labels) {
    const seconds = this.#scrapes.at(-1).time - this.#scrapes[0].time;
    return sum(this.#select(name, labels).map((entry) => this.#increase(entry))) / seconds;
  }

  /** Over all workers, and linear within a bucket. */
  quantile(name, fraction) {
    const counts = new Map();
    for (const entry of this.#select(`${name}_bucket`)) {
      const bound = Number(entry[1].labels.le.replace("Inf", "Infinity"));
      counts.set(bound, (counts.get(bound) ?? 0) + this.#increase(entry));
    }
    const rank = fraction * counts.get(Infinity);
    if (!rank) return NaN;
    let [lower, below] = [0, 0];
    for (const [upper, count] of [...counts].sort(([a], [b]) => a - b)) {
      if (upper === Infinity) return lower;
      if (count >= rank) return lower + ((upper - lower) * (rank - below)) / (count - below);
      [lower, below] = [upper, count];
    }
  }

  #select(name, labels = {}) {
    const wanted = Object.entries(labels);
    return [...this.#scrapes.at(-1).samples].filter(
      ([, sample]) => sample.name === name && wanted.every(([k, v]) => sample.labels[k] === v),
    );
  }

  /** A series that was not there before began at zero. */
  #increase([series, { value }]) {
    return value - (this.#scrapes[0].samples.get(series)?.value ?? 0);
  }
}
