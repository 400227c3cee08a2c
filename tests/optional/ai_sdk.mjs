// A tool loop with the AI SDK, in each API, whole and streamed. It prints one JSON object.
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const options = { baseURL: `${process.argv[2]}/v1`, apiKey: "none" };
const openai = createOpenAI(options);
const models = { chat: openai.chat("m"), responses: openai.responses("m"), messages: createAnthropic(options)("m") };

async function run(model, streams, prompt = "When is high tide?") {
  const ports = [];
  const execute = ({ port }) => (ports.push(port), "14:05");
  const tools = { high_tide: tool({ inputSchema: z.object({ port: z.string() }), execute }) };
  const request = { model, prompt, tools, stopWhen: stepCountIs(3), maxRetries: 0, maxOutputTokens: 50 };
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
  results[`${name}, overlong`] = await run(model, true, "a ".repeat(5000));
}
// Unless it is told that nothing is stored, it sends only a reference to an earlier answer.
const earlier = { type: "text", text: "Hello.", providerOptions: { openai: { itemId: "msg_1" } } };
const question = { role: "user", content: "When is high tide?" };
results.stored = await run(models.responses, false, [question, { role: "assistant", content: [earlier] }, question]);
console.log(JSON.stringify(results));
