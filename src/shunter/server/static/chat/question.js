// A question in the transcript, and its editor.

import { button, element, setText } from "../dom.js";
import { iconButton } from "../icons.js";
import { copyButton } from "./clipboard.js";
import { isSendKey } from "./composer.js";
import { thumbnails } from "./images.js";
import { Versions } from "./versions.js";

export class QuestionView {
  #mark = element("p", { className: "mark" });
  #message;
  #actions;
  #send = button("primary", "Send edit");

  constructor(message, actions) {
    this.#message = message;
    this.#actions = actions;
    this.versions = new Versions(actions.choose);
    this.edit = iconButton("edit", "Edit", () => this.#openEditor());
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
  }

  show(message, { siblings, mark, busy }) {
    this.versions.show(message, siblings, busy);
    this.edit.disabled = this.#send.disabled = busy;
    setText(this.#mark, mark?.words ?? "");
    this.node.classList.toggle("unread", Boolean(mark?.unread));
  }

  #openEditor() {
    let { images } = this.#message;
    const field = element("textarea", {
      value: this.#message.text,
      ariaLabel: "Edited message",
      dir: "auto",
    });
    const pictures = element("div", { className: "thumbnails" });
    const showImages = () =>
      pictures.replaceChildren(
        ...thumbnails(images, (image) => {
          images = images.filter((other) => other !== image);
          showImages();
          field.focus();
        }),
      );
    const close = () => {
      editor.remove();
      this.bubble.hidden = this.tools.hidden = false;
      this.edit.focus();
    };
    const send = () => {
      if (this.#send.disabled || !(field.value.trim() || images.length)) return;
      if (this.#actions.edit(this.#message, { text: field.value, images })) editor.remove();
    };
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
    field.focus();
    field.setSelectionRange(field.value.length, field.value.length);
  }
}
