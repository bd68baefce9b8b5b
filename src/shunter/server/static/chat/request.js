// What is sent for a question. The transcript's marks are worked out from the same functions.

import { samplingOf } from "./sampling.js";

/**
 * Of a path that ends in a question, the messages to send. An earlier question that got no answer
 * is left out, or a bad one would fail every later turn.
 */
export function sentOf(path, { lastMessageOnly }) {
  if (lastMessageOnly) return path.slice(-1);
  const answered = (message, index) => (message.role === "user" ? path[index + 1] : message).text;
  return [...path.slice(0, -1).filter(answered), path.at(-1)];
}

export function requestFor(path, { model, settings, lastMessageOnly }) {
  const system = lastMessageOnly ? "" : settings.system?.trim();
  return {
    model,
    ...samplingOf(settings),
    ...(path.at(-1).cut && { context_management: true }),
    messages: [
      ...(system ? [{ role: "system", content: system }] : []),
      ...sentOf(path, { lastMessageOnly }).map(onTheWire),
    ],
  };
}

function onTheWire({ role, text, images }) {
  if (!images?.length) return { role, content: text };
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return { role, content: [...parts, { type: "text", text }] };
}
