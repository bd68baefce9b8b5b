// The file that chats are exported to and imported from. docs/chat.md describes it.

import { element } from "../dom.js";
import { isImageUrl } from "./images.js";
import { loadChat, save } from "./store.js";

const FORMAT = "shunter-chats";
const VERSION = 1;
/** A browser's longest string is a little more. */
const LARGEST_MIB = 500;

/** Throws, in words for the user, if the file would be too large to import again. */
export async function exportChats(ids, name) {
  const parts = [];
  for (const id of ids) {
    const whole = await loadChat(id);
    if (!whole) continue;
    const messages = Object.values(whole.messages)
      .filter(Boolean)
      .sort((a, b) => a.created - b.created);
    const chat = { ...whole.chat, attachments: whole.attachments ?? [], messages };
    parts.push(parts.length ? ",\n" : "\n", JSON.stringify(chat, null, 1));
  }
  const file = new Blob([
    `{"format": "${FORMAT}", "version": ${VERSION}, "chats": [`,
    ...parts,
    "\n]}\n",
  ]);
  if (file.size > LARGEST_MIB * 2 ** 20) {
    throw new Error(`That would be over ${LARGEST_MIB} MiB. Export the chats one by one.`);
  }
  const href = URL.createObjectURL(file);
  element("a", { href, download: `${name}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/**
 * Adds the chats and messages that this browser lacks, and changes none that it has. Resolves to
 * the number of chats that gained anything. A file with any fault throws, and adds nothing.
 */
export async function importChats(file) {
  let gained = 0;
  for (const { messages, attachments = [], ...chat } of await readChats(file)) {
    const known = await loadChat(chat.id);
    const fresh = messages.filter(({ id }) => !known?.messages[id]);
    if (known && !fresh.length) continue;
    const byId = Object.fromEntries(fresh.map((message) => [message.id, message]));
    save(chat.id, known ? { messages: byId } : { chat, attachments, messages: byId });
    gained += 1;
  }
  return gained;
}

async function readChats(file) {
  const refusal = (reason) => new Error(`${file.name} ${reason} Nothing was imported.`);
  if (file.size > LARGEST_MIB * 2 ** 20) throw refusal(`is over ${LARGEST_MIB} MiB.`);
  let contents;
  try {
    contents = JSON.parse(new TextDecoder("utf-8", { fatal: true }).decode(await file.arrayBuffer()));
  } catch (error) {
    const fault = error instanceof TypeError ? "saved as UTF-8" : "JSON";
    throw refusal(`is not ${fault}, or is incomplete.`);
  }
  if (contents?.format !== FORMAT) throw refusal("is not a file of Shunter's chats.");
  if (contents.version > VERSION) {
    throw refusal(`is in version ${contents.version} of the format. Upgrade Shunter to read it.`);
  }
  try {
    return FILE(contents, "").chats;
  } catch (error) {
    throw refusal(`is damaged: ${error.message}.`);
  }
}

// A reader takes a value and its place in the file. It returns what is to be kept of it, or throws.

const that = (kind, test) => (value, place) => {
  if (!test(value)) throw new Error(`${place.slice(1)} must be ${kind}`);
  return value;
};
const optional = (reader) => (value, place) => (value == null ? value : reader(value, place));
const listOf = (reader) => (value, place) =>
  that("a list", Array.isArray)(value, place).map((item, index) =>
    reader(item, `${place}[${index}]`),
  );
const object = that("an object", (value) => value instanceof Object && !Array.isArray(value));
const mapOf = (reader) => (value, place) =>
  fields(Object.fromEntries(Object.keys(object(value, place)).map((name) => [name, reader])))(
    value,
    place,
  );
const fields = (readers) => (value, place) => {
  object(value, place);
  const read = Object.entries(readers).map(([name, reader]) => [
    name,
    reader(value[name], `${place}.${name}`),
  ]);
  return Object.fromEntries(read.filter(([, kept]) => kept != null));
};
const oneOf = (...values) => that(`one of ${values.join(", ")}`, (value) => values.includes(value));

const text = that("a text", (value) => typeof value === "string");
const number = that("a number", (value) => Number.isFinite(value) && value >= 0);
const time = that(
  "a time in milliseconds",
  (value) => typeof value === "number" && +new Date(value) > 0,
);
const flag = optional(oneOf(true, false));
const id = that(
  "up to 64 small letters and digits",
  (value) => typeof value === "string" && /^[a-z0-9]{1,64}$/.test(value) && !(value in {}),
);
const images = listOf(
  fields({ name: text, url: that("a data: URL of an image", (url) => isImageUrl(String(url))) }),
);

const MESSAGE = { id, parent: optional(id), role: oneOf("user", "assistant"), created: time, text };
const QUESTION = fields({ ...MESSAGE, images, cut: flag });
const ANSWER = fields({
  ...MESSAGE,
  reasoning: text,
  model: text,
  settings: mapOf(text),
  updated: time,
  ending: optional(oneOf("stop", "length", "stopped", "interrupted", "failed")),
  error: optional(text),
  losses: optional(mapOf(number)),
  lastMessageOnly: flag,
  slides: flag,
  ...Object.fromEntries(
    ["window", "promptTokens", "tokens", "seconds", "rate"].map((name) => [name, optional(number)]),
  ),
});

/** Questions and answers alternate from a first question down, so no message is its own ancestor. */
function tree(value, place) {
  const read = (item, at) => ({
    parent: null,
    ...(item?.role === "user" ? QUESTION : ANSWER)(item, at),
  });
  const messages = listOf(read)(value, place);
  const children = Map.groupBy(messages, ({ parent }) => parent);
  const reached = new Map([[null, "assistant"]]);
  for (const [parent, role] of reached) {
    for (const child of children.get(parent) ?? []) {
      if (child.role !== role && !reached.has(child.id)) reached.set(child.id, child.role);
    }
  }
  return that("questions and their answers", () => reached.size > messages.length)(messages, place);
}

const FILE = fields({
  version: oneOf(VERSION),
  chats: listOf(
    fields({
      id,
      title: text,
      created: time,
      updated: time,
      model: optional(text),
      settings: mapOf(text),
      draft: text,
      attachments: optional(images),
      leaf: optional(id),
      messages: tree,
    }),
  ),
});
