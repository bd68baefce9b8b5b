// Keeps chats in IndexedDB, and tells other tabs of each change. docs/chat.md has the layout.
//
// Nothing is written whole. A change is `{ chat, messages, attachments }`, all optional: some of
// the chat's fields, some messages by id (null removes one), and the draft's images. Two tabs
// therefore cannot undo each other's messages. A change that is not on disk yet is laid over
// whatever is read, so the page works on when the disk is full or storage is denied.

import { sleep } from "../dom.js";
import { recall, remember } from "../tab.js";
import { openDB } from "../vendor/idb/index.js";

const VERSION = 1;
const STORES = ["chats", "messages", "attachments"];
const JOURNAL = `unsaved-${VERSION}`;
const RETRY_MS = 3000;

const TROUBLES = {
  QuotaExceededError:
    "The browser's storage is full. Delete a chat to make room, or export this one.",
  VersionError: "Those in this browser belong to a newer version of Shunter.",
};

/**
 * `change` and `remove` have a `detail` of `{ id, change, remote }`. `trouble` tells that the
 * variable below has changed, and `leaving` is the last chance to save.
 */
export const storeEvents = new EventTarget();
/** Why chats are not being saved, in words. */
export let trouble = "";

const unsaved = new Map(recall(JOURNAL));
let tabs = null;
let flushing = false;

const opening = openDatabase();

/** It is `async` so that a refusal rejects: Firefox throws at once where storage is denied. */
async function openDatabase() {
  tabs = new BroadcastChannel(`shunter-chats-${VERSION}`);
  tabs.onmessage = ({ data: { id, change } }) => {
    if (!change) unsaved.delete(id);
    emit(change ? "change" : "remove", { id, change, remote: true });
  };
  return openDB("shunter", VERSION, {
    upgrade(database) {
      database.createObjectStore("chats", { keyPath: "id" });
      database.createObjectStore("messages", { keyPath: ["chat", "id"] });
      database.createObjectStore("attachments", { keyPath: "chat" });
    },
    blocking: (_old, _new, event) => event.target.close(),
  });
}

const messagesOf = (id) => IDBKeyRange.bound([id], [id, []]);

/** Resolves to nothing if the database cannot be read. */
async function read(work) {
  try {
    return await work(await opening);
  } catch (error) {
    setTrouble(error);
  }
}

export async function listChats() {
  const pending = [...unsaved];
  const stored = (await read((database) => database.getAll("chats"))) ?? [];
  const chats = new Map(stored.map((chat) => [chat.id, chat]));
  for (const [id, { chat }] of [...pending, ...unsaved])
    chats.set(id, { ...chats.get(id), ...chat });
  return [...chats.values()].filter((chat) => chat.created).sort((a, b) => b.updated - a.updated);
}

/** Resolves to the whole chat in the shape of a change, or to null. */
export async function loadChat(id) {
  const pending = unsaved.get(id);
  const stored = await read(async (database) => {
    const transaction = database.transaction(STORES);
    const [chat, messages, draft] = await Promise.all([
      transaction.objectStore("chats").get(id),
      transaction.objectStore("messages").getAll(messagesOf(id)),
      transaction.objectStore("attachments").get(id),
    ]);
    const byId = Object.fromEntries(messages.map(({ chat, ...message }) => [message.id, message]));
    return { chat, messages: byId, attachments: draft?.images };
  });
  const whole = merged(merged(stored, pending), unsaved.get(id));
  return whole.chat.created ? whole : null;
}

export function save(id, change) {
  unsaved.set(id, merged(unsaved.get(id), change));
  emit("change", { id, change });
  flush();
}

export async function removeChat(id) {
  unsaved.delete(id);
  await read((database) => {
    const transaction = database.transaction(STORES, "readwrite");
    transaction.objectStore("chats").delete(id);
    transaction.objectStore("messages").delete(messagesOf(id));
    transaction.objectStore("attachments").delete(id);
    return transaction.done;
  });
  tabs?.postMessage({ id });
  emit("remove", { id });
}

const merged = (older, newer) => ({
  chat: { ...older?.chat, ...newer?.chat },
  messages: { ...older?.messages, ...newer?.messages },
  attachments: newer?.attachments ?? older?.attachments,
});

async function flush() {
  if (flushing) return;
  flushing = true;
  while (unsaved.size) {
    let failure = null;
    for (const id of [...unsaved.keys()]) {
      const change = unsaved.get(id);
      if (!change) continue;
      try {
        await write(id, change);
        if (unsaved.get(id) === change) unsaved.delete(id);
        tabs.postMessage({ id, change });
      } catch (error) {
        failure = error;
      }
    }
    setTrouble(failure);
    if (failure) await sleep(RETRY_MS);
  }
  setTrouble(null);
  flushing = false;
}

async function write(id, { chat, messages, attachments }) {
  const transaction = (await opening).transaction(STORES, "readwrite");
  const store = (name) => transaction.objectStore(name);
  async function update() {
    const record = { ...(await store("chats").get(id)), ...chat };
    // Another tab has deleted it.
    if (!record.created) return;
    await Promise.all([
      store("chats").put(record),
      attachments && store("attachments").put({ chat: id, images: attachments }),
      ...Object.entries(messages).map(([key, message]) =>
        message
          ? store("messages").put({ ...message, chat: id })
          : store("messages").delete([id, key]),
      ),
    ]);
  }
  await Promise.all([transaction.done, update()]).catch((error) => {
    throw transaction.error ?? error;
  });
}

function setTrouble(error) {
  const reason = error && (TROUBLES[error.name] ?? "The browser's storage cannot be used.");
  const words = reason ? `Chats are not being saved. ${reason}` : "";
  if (words === trouble) return;
  trouble = words;
  emit("trouble");
}

function emit(type, detail) {
  storeEvents.dispatchEvent(new CustomEvent(type, { detail }));
}

// A page that is leaving cannot wait for IndexedDB. The tab's next page writes what is left.
const journal = () => remember(JOURNAL, [...unsaved]);
addEventListener("pagehide", () => {
  emit("leaving");
  journal();
});
addEventListener("beforeunload", (event) => {
  if (unsaved.size && (!journal() || trouble)) event.preventDefault();
  remember(JOURNAL, null);
});
addEventListener("pageshow", () => remember(JOURNAL, null));
remember(JOURNAL, null);
opening.then(flush, setTrouble);
