// The sidebar: every chat in this browser, to open, rename, export or delete.

import { showDialog } from "../dialogs.js";
import { arrange, button, element, failure, notice, plural, setText } from "../dom.js";
import { icon, iconButton } from "../icons.js";
import { titleOf } from "./conversation.js";
import { listChats, removeChat, save } from "./store.js";
import { exportChats, importChats } from "./transfer.js";

const nameOf = (chat) => chat.title || titleOf(chat.draft) || "New chat";

export class ChatList {
  #search = element("input", {
    type: "search",
    ariaLabel: "Search titles",
    placeholder: "Search titles",
  });
  #items = element("ul", { id: "chats" });
  #report = element("div", { className: "report" });
  #file = element("input", { type: "file", accept: ".json,application/json", hidden: true });
  #exportAll = button("quiet", "Export all", () =>
    this.#export([...this.#chats.keys()], "shunter-chats"),
  );
  #chats = new Map();
  #rows = new Map();
  #current = null;

  constructor({ onNew, onOpen }) {
    this.onOpen = onOpen;
    this.newChat = button("new", icon("add"), onNew);
    this.newChat.append("New chat");
    this.#search.oninput = () => this.#draw();
    this.#file.onchange = () => this.#import();
    const importing = button("quiet", "Import", () => this.#file.click());
    const transfers = element(
      "div",
      { className: "actions" },
      importing,
      this.#exportAll,
      this.#file,
    );
    this.nodes = [this.newChat, this.#search, this.#items, this.#report, transfers];
  }

  async load() {
    this.#chats = new Map((await listChats()).map((chat) => [chat.id, chat]));
    this.#draw();
  }

  /** The chat that was last written in. */
  get latest() {
    return this.#ordered()[0];
  }

  set current(id) {
    this.#current = id;
    this.#draw();
  }

  apply(id, fields) {
    const chat = { ...this.#chats.get(id), ...fields };
    if (!chat.created) return;
    const known = this.#chats.get(id);
    this.#chats.set(id, chat);
    if (!known || nameOf(known) !== nameOf(chat) || known.updated !== chat.updated) this.#draw();
  }

  remove(id) {
    this.#chats.delete(id);
    this.#draw();
    this.#rows.delete(id);
  }

  #ordered() {
    return [...this.#chats.values()].sort((a, b) => b.updated - a.updated);
  }

  #draw() {
    const sought = this.#search.value.trim().toLowerCase();
    const found = this.#ordered().filter((chat) => nameOf(chat).toLowerCase().includes(sought));
    arrange(
      this.#items,
      found.map((chat) => this.#row(chat)),
    );
    this.#search.hidden = !this.#chats.size;
    this.#exportAll.disabled = !this.#chats.size;
  }

  #row(chat) {
    const { id } = chat;
    if (!this.#rows.has(id)) {
      const link = element("a", { href: `#${id}`, onclick: this.onOpen, dir: "auto" });
      const tools = [
        iconButton("edit", "Rename", () => this.#rename(id)),
        iconButton("export", "Export", () => this.#export([id], nameOf(this.#chats.get(id)))),
        iconButton("delete", "Delete", () => this.#delete(id)),
      ];
      this.#rows.set(id, element("li", {}, link, element("span", { role: "group" }, ...tools)));
    }
    const row = this.#rows.get(id);
    const [link, tools] = row.children;
    setText(link, (link.title = tools.ariaLabel = nameOf(chat)));
    link.ariaCurrent = id === this.#current ? "page" : null;
    return row;
  }

  async #rename(id) {
    const input = element("input", {
      value: nameOf(this.#chats.get(id)),
      required: true,
      maxLength: 200,
    });
    const asking = showDialog("Rename chat", [element("label", {}, "Title", input)], {
      action: "Rename",
    });
    input.select();
    if ((await asking) && input.value.trim()) save(id, { chat: { title: input.value.trim() } });
    this.#rows.get(id)?.firstChild.focus();
  }

  async #delete(id) {
    const warning = element("p", {}, `“${nameOf(this.#chats.get(id))}” cannot be brought back.`);
    if (await showDialog("Delete chat", [warning], { action: "Delete" })) await removeChat(id);
    (this.#rows.get(id)?.firstChild ?? this.newChat).focus();
  }

  #export(ids, name) {
    this.#report.replaceChildren();
    exportChats(ids, name).catch((error) => this.#report.replaceChildren(failure(error)));
  }

  async #import() {
    const [file] = this.#file.files;
    this.#file.value = "";
    this.#report.replaceChildren();
    try {
      const gained = await importChats(file);
      const words = gained
        ? `Imported ${plural(gained, "chat")}.`
        : `${file.name} has nothing new.`;
      this.#report.replaceChildren(notice(words));
    } catch (error) {
      this.#report.replaceChildren(failure(error));
    }
  }
}
