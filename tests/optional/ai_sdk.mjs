// A tool loop with the AI SDK, in each API, whole and streamed. It prints one JSON object.
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const options = { baseURL: `${process.argv[2]}/v1`, apiKey: "none" };
const openai = createOpenAI(options);
const models = { chat: openai.chat("m"), responses: openai.responses("m"), messages: createAnthropic(options)("m") };

async function run(model, streams, { prompt = "When is high tide?", store = false } = {}) {
  const ports = [];
  const execute = ({ port }) => (ports.push(port), "14:05");
  const tools = { high_tide: tool({ inputSchema: z.object({ port: z.string() }), execute }) };
  const request = { model, prompt, tools, stopWhen: stepCountIs(3), maxRetries: 0, maxOutputTokens: 50 };
  request.providerOptions = { openai: { store } };
  let error;
  try {
    const result = streams ? streamText({ ...request, onError: (e) => (error ??= e.error) }) : await generateText(request);
    const text = await result.text;
    return error ? JSON.stringify(error.message ?? error) : [ports, text];
  } catch (thrown) {
    return JSON.stringify((error ?? thrown).message ?? error);
  }
}

const results = {};
for (const [name, model] of Object.entries(models)) {
  results[name] = [await run(model, false), await run(model, true)];
  results[`${name}, overlong`] = await run(model, true, { prompt: "a ".repeat(5000) });
}
results.stored = await run(models.responses, false, { store: true });
console.log(JSON.stringify(results));
