// The server's API key. It is kept for this tab alone: it survives a reload and a visit to the
// reference, and is in no saved or exported chat.

import { element } from "./dom.js";
import { recall, remember } from "./tab.js";

let key = recall("key") ?? "";
let asking = null;
let declined = false;

function setKey(text) {
  key = text.trim();
  declined = false;
  remember("key", key);
}

/** A header is bytes, and the server compares them with the key's UTF-8. */
export const authorization = () =>
  key && `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;

/** Resolves to whether a key was given. Once the user has declined, it asks only if `again`. */
export async function askForKey({ again = false } = {}) {
  if (declined && !again) return false;
  return (asking ??= ask().finally(() => (asking = null)));
}

async function ask() {
  const input = element("input", { type: "password", required: true, autocomplete: "off" });
  const form = element(
    "form",
    { method: "dialog" },
    element("p", {}, key ? "That key is wrong." : "This server needs a key."),
    element("label", {}, "API key", input),
    element("button", { className: "primary", value: "given" }, "Continue"),
  );
  const dialog = document.body.appendChild(element("dialog", { ariaLabel: "Key" }, form));
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve));
  dialog.remove();
  declined = dialog.returnValue !== "given";
  if (!declined) setKey(input.value);
  return !declined;
}
