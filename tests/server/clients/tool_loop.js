// Usage: node tool_loop.js URL. Prints what the AI SDK made of a tool loop and a further turn, whole and streamed.
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

async function converse(generate, openai) {
  const asked = [];
  const get_weather = tool({
    description: "Get the weather.",
    inputSchema: z.object({ city: z.string() }),
    execute: async ({ city }) => {
      asked.push(city);
      return '{"sky": "clear", "celsius": 18}';
    },
  });
  const model = createOpenAI({ baseURL: `${process.argv[2]}/v1`, apiKey: "none" })("m");
  const settings = { model, tools: { get_weather }, stopWhen: stepCountIs(3), maxRetries: 0, providerOptions: { openai } };
  const messages = [{ role: "user", content: "What is the weather in Porto?" }];
  const first = await generate({ ...settings, messages });
  const answer = await first.text;
  messages.push(...(await first.response).messages, { role: "user", content: "Hello!" });
  const greeting = await (await generate({ ...settings, messages })).text;
  const promptTokens = (await first.steps).map((step) => step.usage.inputTokens);
  return { asked, answer, greeting, promptTokens };
}

const unstored = { store: false, include: ["reasoning.encrypted_content"] };
const results = [];
for (const generate of [generateText, streamText]) {
  results.push(await converse(generate, {}), await converse(generate, unstored));
}
console.log(JSON.stringify(results));
