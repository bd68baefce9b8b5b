// One chat: its settings, its draft and a tree of messages.
//
// An edited question and a regenerated answer are siblings of the old ones, so neither loses
// anything. What is shown and sent is one path through the tree.

import { save } from "./store.js";

const TITLE_LENGTH = 60;

/** `crypto.randomUUID` is missing from a page that is served over plain HTTP to another machine. */
export const newId = () =>
  Array.from(crypto.getRandomValues(new Uint32Array(3)), (part) => part.toString(36)).join("");

export function titleOf(text) {
  const opening = text.trimStart().slice(0, 1000).replace(/\s+/g, " ");
  return [...opening].slice(0, TITLE_LENGTH).join("").trimEnd();
}

const titleFor = ({ text, images }) => titleOf(text) || (images?.[0]?.name ?? "");

export class Conversation {
  messages = new Map();
  attachments = [];
  /** The answer that this tab is receiving for it. */
  reply = null;

  /** `whole` is what the store has. */
  constructor(whole) {
    this.apply(whole);
    this.stored = true;
  }

  /** It is not stored until something is put in it. */
  static blank(settings) {
    const now = Date.now();
    const chat = { id: newId(), title: "", created: now, updated: now, settings, draft: "" };
    return Object.assign(new Conversation({ chat }), { stored: false });
  }

  get id() {
    return this.record.id;
  }

  get isEmpty() {
    return !this.messages.size && !this.record.draft && !this.attachments.length;
  }

  apply({ chat, messages = {}, attachments }) {
    this.record = { ...this.record, ...chat };
    this.attachments = attachments ?? this.attachments;
    for (const [id, message] of Object.entries(messages)) {
      if (message) this.messages.set(id, message);
      else this.messages.delete(id);
    }
  }

  change(change) {
    this.apply(change);
    const first = !this.stored;
    this.stored = true;
    save(this.id, first ? { ...change, chat: this.record } : change);
  }

  /** Adds a message, and makes it the end of the path. */
  add(parent, fields) {
    const now = Date.now();
    const message = { id: newId(), parent, created: now, ...fields };
    const chat = { leaf: message.id, updated: now };
    if (!this.record.title) chat.title = titleFor(message);
    this.change({ chat, messages: { [message.id]: message } });
    return message;
  }

  /** Removes the last messages of a path, oldest first. */
  takeBack(...messages) {
    const chat = { leaf: messages[0].parent };
    if (this.messages.size === messages.length && this.record.title === titleFor(messages[0])) {
      chat.title = "";
    }
    this.change({ chat, messages: Object.fromEntries(messages.map(({ id }) => [id, null])) });
  }

  /** The messages under each id, oldest first. The first questions are under null. */
  children() {
    const ordered = [...this.messages.values()].sort((a, b) => a.created - b.created);
    return Map.groupBy(ordered, (message) => message.parent);
  }

  /** From the first question down to the message `id`. */
  pathTo(id) {
    const path = [];
    for (let message; (message = this.messages.get(id)); id = message.parent) path.push(message);
    return path.reverse();
  }

  /** Through the chosen message, and on through the newest of what follows it. */
  path(children = this.children()) {
    const path = this.pathTo(this.record.leaf);
    for (let next; (next = children.get(path.at(-1)?.id ?? null)?.at(-1));) path.push(next);
    return path;
  }
}
