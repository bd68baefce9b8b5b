// The chat's part of the side panel: how full the window is, and the settings for the next answer.

import { count, element, setText } from "../dom.js";
import { clearFailures, showFailure } from "../failures.js";
import { SAMPLING } from "./sampling.js";

export class Settings {
  #system = element(
    "label",
    { className: "wide" },
    "System message",
    element("textarea", { name: "system", rows: 3 }),
  );
  #form = element(
    "form",
    { id: "sampling", autocomplete: "off" },
    this.#system,
    ...Object.entries(SAMPLING).map(([name, { label, whole, placeholder = "default" }]) => {
      const inputMode = whole ? "numeric" : "decimal";
      return element("label", {}, label, element("input", { name, inputMode, placeholder }));
    }),
  );
  node = element("section", {}, element("h2", {}, "This chat's settings"), this.#form);
  #conversation;

  constructor() {
    this.#form.oninput = ({ target: { name, value } }) => {
      const settings = { ...this.#conversation.record.settings, [name]: value };
      this.#conversation.change({ chat: { settings } });
    };
  }

  open(conversation) {
    this.#conversation = conversation;
    this.clearFailure();
  }

  show(model) {
    this.#system.hidden = Boolean(model.last_message_only);
    for (const field of this.#form.elements) {
      const value = this.#conversation.record.settings[field.name] ?? "";
      if (field.value !== value) field.value = value;
    }
  }

  /** Returns whether the failure is that of a setting. */
  fail(error) {
    const mine = Object.hasOwn(SAMPLING, error.param);
    if (mine) showFailure(this.#form, error);
    return mine;
  }

  clearFailure() {
    clearFailures(this.#form);
  }
}

export class ContextMeter {
  #meter = element("meter", { ariaLabel: "Context used" });
  #words = element("p", { className: "hint" });
  node = element(
    "section",
    { id: "context" },
    element("h2", {}, "Context"),
    this.#meter,
    this.#words,
  );

  /** Of the latest answer that has been counted, in the window of the model that gave it. */
  show(answer, model) {
    const { promptTokens = 0, tokens = 0, window = model.max_model_len } = answer ?? {};
    this.node.hidden = !window;
    const total = promptTokens + tokens;
    Object.assign(this.#meter, { max: window ?? 1, value: total });
    const slid = total > window ? ` The window has slid past ${count(total - window)} more.` : "";
    setText(this.#words, `${count(Math.min(total, window))} of ${count(window)} tokens.${slid}`);
  }
}
