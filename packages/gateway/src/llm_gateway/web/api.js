// The gateway's OpenAI routes, with every way in which they fail turned into an Error.

const CUT = "The connection ended before the reply did.";

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export class Api {
  key = ""; // in memory only, so that nothing else on this origin can read it later

  /** The names of the models that can chat. */
  async models() {
    const response = await this.#request("v1/models");
    const { data } = await response.json();
    return data.filter((card) => card.task === "generate").map((card) => card.id);
  }

  /** Yields each chunk of a reply, with the second at which it arrived. */
  async *chat(fields, signal) {
    // With the usage on every chunk, a reply that is stopped has its figures too.
    const stream_options = { include_usage: true, continuous_usage_stats: true };
    const body = JSON.stringify({ ...fields, stream: true, stream_options });
    const response = await this.#request("v1/chat/completions", { method: "POST", body, signal });
    for await (const [data, time] of events(response)) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ApiError(chunk.error.message);
      yield [chunk, time];
    }
    throw new ApiError(CUT);
  }

  async #request(path, options = {}) {
    const headers = options.body ? { "Content-Type": "application/json" } : {};
    if (this.key) headers.Authorization = `Bearer ${this.key}`;
    const response = await fetch(path, { ...options, headers }).catch(() => {
      throw new ApiError("The gateway cannot be reached.");
    });
    if (response.ok) return response;
    const body = await response.json().catch(() => null); // a proxy's error is not JSON
    const message = body?.error?.message ?? `The reply had HTTP status ${response.status}.`;
    throw new ApiError(message, response.status);
  }
}

export function now() {
  return performance.now() / 1000;
}

/** The data of server-sent events. EventSource cannot POST, or send a key. */
async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const time = now();
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data:")) yield [line.slice("data:".length).trim(), time];
    }
  }
}
