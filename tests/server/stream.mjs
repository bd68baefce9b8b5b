// Streams one answer with the official Node client: its deltas, then what the client assembled.
import OpenAI from "openai";

const [baseURL, content] = process.argv.slice(2);
const stream = new OpenAI({ baseURL, apiKey: "key", maxRetries: 0 }).chat.completions.stream({
  model: "any",
  messages: [{ role: "user", content }],
  temperature: 0,
  max_tokens: 30,
  stream_options: { include_usage: true },
});

let text = "";
for await (const chunk of stream) text += chunk.choices[0]?.delta.content ?? "";
const { choices, usage } = await stream.finalChatCompletion();
console.log(text);
console.log(choices[0].message.content);
console.log(choices[0].finish_reason, usage.total_tokens);
