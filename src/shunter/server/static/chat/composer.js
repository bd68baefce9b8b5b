// Where a question is written: its text and images, and the button that sends or stops.

import { button, element, notice, setText } from "../dom.js";
import { clearFailures, showFailure } from "../failures.js";
import { iconButton } from "../icons.js";
import { draftIn, keepDraft } from "./drafts.js";
import { IMAGE_TYPES, readImage, thumbnails } from "./images.js";

const ALONE =
  "This model continues your newest message alone. It reads no system message and no earlier turns.";

/** A phone's keyboard has no Shift and Enter, so there Enter starts a new line. */
export const isSendKey = (event) =>
  event.key === "Enter" &&
  !event.shiftKey &&
  (event.ctrlKey || event.metaKey || !matchMedia("(pointer: coarse)").matches);

export class Composer {
  field = element("textarea", {
    id: "message",
    rows: 1,
    ariaLabel: "Message",
    placeholder: "Write a message",
  });
  #files = element("input", {
    type: "file",
    accept: String(IMAGE_TYPES),
    multiple: true,
    hidden: true,
  });
  #attach = iconButton("image", "Add image", () => this.#files.click());
  #action = button("primary", "Send");
  #images = element("div", { className: "thumbnails" });
  #alone = notice(ALONE);
  #failures = element("div", { className: "failures" });
  node = element(
    "form",
    { id: "composer" },
    this.#alone,
    this.#failures,
    element(
      "div",
      { className: "box" },
      this.#images,
      element("div", {}, this.field, this.#files, this.#attach, this.#action),
    ),
  );
  #conversation;
  #shownImages = null;
  #takesImages = false;
  #reading = Promise.resolve();

  /** Pasting and dropping work anywhere on the page, until `signal` aborts. */
  constructor({ onSend, onStop, signal }) {
    const send = () => this.#reading.then(onSend);
    this.field.oninput = () => this.#keepDraft();
    this.field.onkeydown = (event) => {
      if (!isSendKey(event)) return;
      event.preventDefault();
      send();
    };
    this.#action.onclick = (event) => {
      // The button changes its meaning under the second half of a double click.
      if (event.detail < 2) (this.#conversation.reply ? onStop : send)();
      this.field.focus();
    };
    this.#files.onchange = () => {
      this.#add([...this.#files.files]);
      this.#files.value = "";
    };

    const listen = (type, listener) => document.addEventListener(type, listener, { signal });
    const hasFiles = (event) => event.dataTransfer.types.includes("Files");
    listen("paste", (event) => {
      // Office programs put a picture of the selection beside its text.
      const { files, types } = event.clipboardData;
      if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
      event.preventDefault();
      this.#add([...files]);
    });
    listen("dragover", (event) => {
      if (!hasFiles(event)) return;
      event.preventDefault();
      this.node.classList.add("dropping");
    });
    listen("dragleave", () => this.node.classList.remove("dropping"));
    listen("drop", (event) => {
      if (!hasFiles(event)) return;
      event.preventDefault();
      this.node.classList.remove("dropping");
      this.#add([...event.dataTransfer.files]);
    });
  }

  open(conversation) {
    this.#conversation = conversation;
    this.field.value = draftIn(conversation.id) || conversation.record.draft;
    this.clearFailure();
  }

  show(model) {
    const { reply, attachments } = this.#conversation;
    setText(this.#action, reply ? "Stop" : "Send");
    this.#takesImages = model.capabilities.includes("images");
    this.#attach.hidden = !this.#takesImages;
    this.#alone.hidden = !model.last_message_only;
    if (attachments === this.#shownImages) return;
    this.#shownImages = attachments;
    this.#images.replaceChildren(...thumbnails(attachments, (image) => this.#remove(image)));
  }

  get question() {
    const [text, images] = [this.field.value, this.#conversation.attachments];
    return text.trim() || images.length ? { text, images } : null;
  }

  set question({ text, images }) {
    this.field.value = text;
    this.#keepDraft({ attachments: images });
  }

  /** Marks the field if the fault is in what was written. A `remedy` is a button to offer. */
  fail(message, { marks = true, remedy } = {}) {
    const note = showFailure(this.node, { message }, { field: marks ? this.field : null });
    this.#failures.append(note);
    if (remedy) note.append(" ", remedy);
  }

  clearFailure() {
    clearFailures(this.node);
  }

  /** The chat has the draft that was typed last. Each tab also has its own, which it prefers. */
  #keepDraft(change) {
    keepDraft(this.#conversation.id, this.field.value);
    this.#conversation.change({ chat: { draft: this.field.value }, ...change });
  }

  /** A question that is sent meanwhile waits for its images. */
  #add(files) {
    const conversation = this.#conversation;
    if (!this.#takesImages) return this.fail("This model reads only text.", { marks: false });
    this.clearFailure();
    this.#reading = this.#reading.then(async () => {
      const results = await Promise.allSettled(files.map(readImage));
      const images = results.flatMap(({ value }) => value ?? []);
      const refusals = results.flatMap(({ reason }) => reason?.message ?? []);
      if (images.length)
        conversation.change({ attachments: [...conversation.attachments, ...images] });
      if (refusals.length) this.fail(refusals.join(" "), { marks: false });
      this.field.focus();
    });
  }

  #remove(image) {
    const attachments = this.#conversation.attachments.filter((other) => other !== image);
    this.#conversation.change({ attachments });
    this.clearFailure();
    this.field.focus();
  }
}
