// A question in the transcript, and its editor.

import { button, element, setText } from "../dom.js";
import { iconButton } from "../icons.js";
import { copyButton } from "./clipboard.js";
import { isSendKey } from "./composer.js";
import { editIn, keepEdit } from "./drafts.js";
import { thumbnails } from "./images.js";
import { Versions } from "./versions.js";

export class QuestionView {
  #mark = element("p", { className: "mark" });
  #chat;
  #message;
  #actions;
  #send = button("primary", "Send edit");

  constructor(message, actions, chat) {
    this.#chat = chat;
    this.#message = message;
    this.#actions = actions;
    this.versions = new Versions(actions.choose);
    this.edit = iconButton("edit", "Edit", () => {
      const field = this.#openEditor({ text: message.text, images: [...message.images.keys()] });
      field.focus();
      field.setSelectionRange(field.value.length, field.value.length);
    });
    this.bubble = element(
      "div",
      { className: "bubble" },
      element("div", { className: "thumbnails" }, ...thumbnails(message.images)),
      element("p", { className: "text", dir: "auto" }, message.text),
    );
    const copy = copyButton("Copy question", () => message.text);
    this.tools = element("div", { className: "tools" }, this.versions.node, copy, this.edit);
    const heading = element("h2", { className: "unseen" }, "You");
    this.node = element(
      "article",
      { className: "turn user" },
      heading,
      this.bubble,
      this.#mark,
      this.tools,
    );
    const unsent = editIn(chat, message.id);
    if (unsent) this.#openEditor(unsent);
  }

  show(message, { siblings, mark, busy }) {
    this.versions.show(message, siblings, busy);
    this.edit.disabled = this.#send.disabled = busy;
    setText(this.#mark, mark?.words ?? "");
    this.node.classList.toggle("unread", Boolean(mark?.unread));
  }

  /** Returns its field. */
  #openEditor({ text, images: kept }) {
    const { id, images } = this.#message;
    const field = element("textarea", { value: text, ariaLabel: "Edited message", dir: "auto" });
    const pictures = element("div", { className: "thumbnails" });
    const chosen = () => kept.map((index) => images[index]);
    const keep = () => keepEdit(this.#chat, id, { text: field.value, images: kept });
    const showImages = () =>
      pictures.replaceChildren(
        ...thumbnails(chosen(), (image) => {
          kept = kept.filter((index) => images[index] !== image);
          keep();
          showImages();
          field.focus();
        }),
      );
    const close = () => {
      keepEdit(this.#chat, id);
      editor.remove();
      this.bubble.hidden = this.tools.hidden = false;
      this.edit.focus();
    };
    const send = () => {
      if (this.#send.disabled || !(field.value.trim() || kept.length)) return;
      if (this.#actions.edit(this.#message, { text: field.value, images: chosen() })) close();
    };
    field.oninput = keep;
    this.#send.onclick = send;
    const buttons = element(
      "div",
      { className: "actions" },
      button("", "Cancel", close),
      this.#send,
    );
    const editor = element("div", { className: "editor" }, pictures, field, buttons);
    editor.onkeydown = (event) => {
      if (event.key === "Escape") close();
      else if (event.target === field && isSendKey(event)) send();
      else return;
      event.preventDefault();
    };
    showImages();
    this.bubble.hidden = this.tools.hidden = true;
    this.bubble.after(editor);
    return field;
  }
}
