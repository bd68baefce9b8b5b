// Calls the server, and asks for its key when it wants one. Paths are relative, so that the page
// also works behind a proxy's prefix.

import { element } from "./dom.js";

let key = "";
let asking = null;

export async function json(path, body) {
  return (await call(path, body)).json();
}

/** Yields the events of a streamed reply. */
export async function* events(path, body, signal) {
  const response = await call(path, body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the answer ended.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

/** Resolves to a successful response. Any other is thrown, with its `status`. */
export async function call(path, body, signal) {
  for (;;) {
    const response = await fetch(path, {
      method: body ? "POST" : "GET",
      headers: { "Content-Type": "application/json", ...(key && { Authorization: bearer() }) },
      body: JSON.stringify(body),
      signal,
    });
    if (response.ok) return response;
    const { status } = response;
    if (status !== 401) throw Object.assign(new Error(await reason(response)), { status });
    await (asking ??= askForKey());
  }
}

/** A header is bytes, and the server compares them with the key's UTF-8. */
const bearer = () => `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;

async function reason(response) {
  const { error, detail } = await response.json().catch(() => ({}));
  return error?.message ?? detail?.[0]?.msg ?? detail ?? `The server answered ${response.status}.`;
}

/** The key is kept in memory alone, and is forgotten with the page. */
async function askForKey() {
  const input = element("input", { type: "password", required: true, autocomplete: "off" });
  const form = element(
    "form",
    { method: "dialog" },
    element("p", {}, key ? "That key is wrong." : "This server needs a key."),
    element("label", {}, "API key", input),
    element("button", { className: "primary" }, "Continue"),
  );
  const dialog = document.body.appendChild(element("dialog", {}, form));
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve));
  dialog.remove();
  key = input.value.trim();
  asking = null;
}
