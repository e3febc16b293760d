// One reply in the conversation: its text as it streams, and how fast it came.

import { fromTemplate } from "./dom.js";
import { duration, number } from "./format.js";

export class Reply {
  element = fromTemplate("reply").firstElementChild;
  #sent;
  #first;
  #last;
  #usage;
  #ending;

  /** Times are in seconds. They are the browser's, so they include the network. */
  constructor(sent) {
    this.#sent = sent;
  }

  get text() {
    return this.#part(".content").textContent;
  }

  add({ choices: [choice], usage }, time) {
    this.#usage = usage ?? this.#usage;
    if (choice) {
      this.#first ??= time;
      this.#last = time;
      const { content, reasoning } = choice.delta;
      if (content) this.#part(".content").append(content);
      if (reasoning) {
        this.#part(".reasoning").append(reasoning);
        this.#part("details").hidden = false;
      }
      if (choice.finish_reason === "length") this.#ending = "token limit reached";
    }
    this.#showFigures();
  }

  stop() {
    this.#ending = "stopped";
    this.#showFigures();
  }

  fail(message) {
    this.#part(".error").textContent = message;
  }

  close() {
    this.element.ariaBusy = "false";
  }

  #showFigures() {
    const tokens = this.#usage?.completion_tokens;
    const cached = this.#usage?.prompt_tokens_details.cached_tokens;
    const decoding = this.#last - this.#first;
    const figures = [
      this.#first !== undefined && `TTFT ${duration(this.#first - this.#sent)}`,
      // The inverse of TPOT: the first token's time is the prompt's. A reply that came in one
      // piece has no rate.
      tokens > 1 && decoding > 0 && `${number((tokens - 1) / decoding)} tokens/s`,
      tokens && `${tokens} ${tokens === 1 ? "token" : "tokens"}`,
      cached && `${cached} of ${this.#usage.prompt_tokens} prompt tokens cached`,
      this.#ending,
    ];
    this.#part(".figures").textContent = figures.filter(Boolean).join(" · ");
  }

  #part(selector) {
    return this.element.querySelector(selector);
  }
}
