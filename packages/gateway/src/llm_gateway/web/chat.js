// The playground: its settings, the API key, and the conversation.

import { now } from "./api.js";
import { fromTemplate, pause } from "./dom.js";
import { Reply } from "./reply.js";

const RETRY_SECONDS = 2;

export class Chat {
  #api;
  #history = [];
  #turn = null; // the AbortController of the reply under way
  #settings = document.forms.settings;
  #composer = document.forms.composer;
  #keyForm = document.forms.key;
  #log = document.getElementById("log");
  #notice = document.getElementById("notice");

  constructor(api) {
    this.#api = api;
    const { message, stop, clear } = this.#composer.elements;
    onSubmit(this.#composer, () => this.#send());
    onSubmit(this.#keyForm, () => this.#useKey());
    stop.addEventListener("click", () => this.#turn?.abort());
    clear.addEventListener("click", () => this.#clear());
    message.addEventListener("keydown", (event) => {
      if (event.isComposing) return; // these keys then belong to the input method
      if (event.key === "Escape") this.#turn?.abort();
      if (event.key === "Enter" && !event.shiftKey) {
        event.preventDefault();
        this.#composer.requestSubmit();
      }
    });
  }

  /** Keeps trying, since the gateway answers 503 while its model loads. */
  async loadModels() {
    const picker = this.#settings.elements.model;
    for (;;) {
      try {
        const [names, chosen] = [await this.#api.models(), picker.value];
        picker.replaceChildren(...names.map((n) => new Option(n, n, false, n === chosen)));
        this.#notice.textContent = names.length ? "" : "No model here can chat.";
        return;
      } catch (error) {
        if (error.status === 401) return this.#askForKey();
        this.#notice.textContent = `${error.message} Trying again…`;
      }
      await pause(RETRY_SECONDS);
    }
  }

  #askForKey() {
    this.#notice.textContent = this.#api.key
      ? "The gateway refused that API key."
      : "This gateway needs an API key.";
    this.#keyForm.hidden = false;
    this.#keyForm.elements.key.focus();
  }

  #useKey() {
    this.#api.key = this.#keyForm.elements.key.value.trim();
    this.#keyForm.reset();
    this.#keyForm.hidden = true;
    this.#composer.elements.message.focus();
    this.loadModels();
  }

  #clear() {
    this.#turn?.abort();
    this.#history = [];
    this.#log.replaceChildren();
    this.#composer.elements.message.focus();
  }

  async #send() {
    const box = this.#composer.elements.message;
    if (this.#turn || !box.value.trim() || !this.#settings.reportValidity()) return;
    const question = { role: "user", content: box.value };
    const history = this.#history; // if it is cleared meanwhile, this turn goes with the old one
    const reply = this.#begin(question.content);
    const { signal } = this.#turn;
    try {
      for await (const [chunk, time] of this.#api.chat(this.#fields(question), signal)) {
        this.#following(() => reply.add(chunk, time));
      }
    } catch (error) {
      this.#following(() => (signal.aborted ? reply.stop() : reply.fail(error.message)));
      if (error.status === 401) this.#askForKey();
      if (!signal.aborted) {
        box.value ||= question.content; // a failed turn is not kept, so Enter tries it again
        return;
      }
    } finally {
      reply.close();
      this.#setTurn(null);
    }
    history.push(question, { role: "assistant", content: reply.text });
  }

  #begin(text) {
    const question = fromTemplate("question").firstElementChild;
    const reply = new Reply(now());
    question.textContent = text;
    this.#log.append(question, reply.element);
    this.#log.scrollTop = this.#log.scrollHeight;
    this.#composer.reset();
    this.#setTurn(new AbortController());
    return reply;
  }

  #setTurn(turn) {
    const { message, send, stop } = this.#composer.elements;
    this.#turn = turn;
    // A button that is disabled would take the keyboard's focus with it.
    if ([send, stop].includes(document.activeElement)) message.focus();
    send.disabled = turn !== null;
    stop.disabled = turn === null;
  }

  #fields(question) {
    const { model, system, temperature, max_tokens } = this.#settings.elements;
    const opening = system.value.trim() ? [{ role: "system", content: system.value }] : [];
    return {
      model: model.value,
      messages: [...opening, ...this.#history, question],
      // An empty box is NaN, which JSON writes as null, which asks for the default.
      temperature: temperature.valueAsNumber,
      max_tokens: max_tokens.valueAsNumber,
    };
  }

  /** Keeps the end in view through a change, unless the reader has scrolled away from it. */
  #following(change) {
    const log = this.#log;
    const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 16;
    change();
    if (atEnd) log.scrollTop = log.scrollHeight;
  }
}

function onSubmit(form, action) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}
