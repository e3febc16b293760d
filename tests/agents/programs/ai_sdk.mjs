// One conversation through the AI SDK. Its arguments are a provider, and the user's turns.

import { readFileSync } from "node:fs";
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [provider, ...questions] = process.argv.slice(2);
const server = { baseURL: "http://127.0.0.1:8000/v1", apiKey: "unused" };
const models = {
  responses: createOpenAI(server),
  chat: createOpenAI(server).chat,
  messages: createAnthropic(server),
  compatible: createOpenAICompatible({ name: "throughline", ...server }),
};
const settings = {
  model: models[provider]("my-model"),
  system: readFileSync(new URL("instructions.txt", import.meta.url), "utf8"),
  tools: {
    read_file: tool({
      description: "Gives the text of a file.",
      inputSchema: z.object({ path: z.string(), reader: z.email().optional() }),
      execute: ({ path }) => readFileSync(path, "utf8"),
    }),
  },
  stopWhen: stepCountIs(3),
};

const messages = [];
for (const [turn, content] of questions.entries()) {
  messages.push({ role: "user", content });
  const result = await (turn ? generateText : streamText)({ ...settings, messages });
  console.log(await result.text);
  messages.push(...(await result.response).messages);
}
