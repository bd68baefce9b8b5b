// An answer in the transcript: the wait for it, its text, and what its model did not read.

import { button, count, element, notice, plural, setText } from "../dom.js";
import { iconButton } from "../icons.js";
import { isLoaded } from "../shell/models.js";
import { copyButton } from "./clipboard.js";
import { noticesOf } from "./losses.js";
import { Markdown } from "./markdown.js";
import { Versions } from "./versions.js";

const ENDINGS = {
  length: "reached the token limit",
  stopped: "stopped",
  interrupted: "interrupted when its page closed",
};

export class AnswerView {
  #message;
  #markdown = new Markdown();
  #thought = element("p", { className: "text", dir: "auto" });
  #reasoning = element(
    "details",
    {},
    element("summary", {}, "Reasoning, which is not sent back to the model"),
    this.#thought,
  );
  #stage = element("p", { className: "hint" });
  #progress = element("progress", { ariaLabel: "Waiting for the answer" });
  #waiting = element("div", { className: "waiting" }, this.#stage, this.#progress);
  #mark = element("p", { className: "mark" });
  #notices = element("div", { className: "notices" });
  #shownNotices = "";
  #error = element("p", { className: "error" });
  #figures = element("span", { className: "figures" });

  constructor(message, actions) {
    const again = () => actions.regenerate(this.#message);
    this.versions = new Versions(actions.choose);
    this.copy = copyButton("Copy answer", () => this.#message.text);
    this.regenerate = iconButton("regenerate", "Regenerate", again);
    this.retry = button("", "Retry", again);
    this.inspect = iconButton("prompt", "What the model read", () =>
      actions.inspect(this.#message),
    );
    const buttons = [this.retry, this.versions.node, this.copy, this.regenerate, this.inspect];
    this.node = element(
      "article",
      { className: "turn assistant" },
      element("h2", { className: "unseen" }, "Answer"),
      this.#reasoning,
      this.#markdown.node,
      this.#mark,
      this.#waiting,
      // They follow the text, so that they are in view where the reader is.
      this.#notices,
      this.#error,
      element("div", { className: "tools" }, ...buttons, this.#figures),
    );
  }

  /** `reply` is given while this tab receives the answer. */
  show(message, { siblings, mark, busy, reply, model }) {
    this.#message = message;
    const { text, reasoning, ending, error } = message;
    const unfinished = ending === "failed" || ending === "interrupted" || Boolean(ending && !text);
    this.node.ariaBusy = String(!ending);
    this.node.classList.toggle("unread", Boolean(mark?.unread && text));
    this.#markdown.show(text, !ending);
    this.#reasoning.hidden = !reasoning;
    setText(this.#thought, reasoning);
    setText(this.#mark, (text && mark?.words) || "");
    this.#showWaiting(reply, model);
    this.#showNotices([...noticesOf(message)]);
    this.#error.hidden = !error;
    setText(this.#error, error ?? "");
    setText(this.#figures, [...figuresOf(message, reply, model)].join(" · "));
    this.versions.show(message, siblings, busy);
    this.copy.hidden = !text;
    this.inspect.hidden = message.promptTokens === undefined;
    this.retry.hidden = !unfinished;
    this.regenerate.hidden = !ending || unfinished;
    this.retry.disabled = this.regenerate.disabled = busy;
  }

  #showWaiting(reply, model) {
    this.#waiting.hidden = !reply || reply.stage === "writing";
    if (this.#waiting.hidden) return;
    const seconds = Math.floor((performance.now() - reply.began) / 1000);
    setText(this.#stage, stageOf(reply, model) + (seconds ? ` · ${seconds} s` : ""));
    // Most of an image's time goes into encoding it, during which the count stands still.
    const { processed, cache, total } = reply.progress ?? {};
    if (processed > cache && !reply.hasImages) this.#progress.value = processed / total;
  }

  #showNotices(notices) {
    if (String(notices) === this.#shownNotices) return;
    this.#shownNotices = String(notices);
    this.#notices.replaceChildren(...notices.map(notice));
  }
}

function stageOf({ stage, progress, hasImages, message }, model) {
  if (stage === "queued") return "Waiting in the queue";
  if (stage === "reading") {
    const read = `${count(progress.processed)} of ${count(progress.total)} tokens`;
    return `Reading the ${hasImages ? "image and the prompt" : "prompt"}: ${read}`;
  }
  if (model.id === message.model && !isLoaded(model)) return `Loading ${model.id}`;
  return hasImages ? "Sending the image" : "Sending";
}

function* figuresOf({ ending, model, tokens, seconds, rate, text, reasoning }, reply, current) {
  if (model !== current.id) yield model;
  if (tokens) yield `${plural(tokens, "token")} in ${(seconds ?? 0).toFixed(1)} s`;
  if (rate) yield `${rate < 10 ? rate.toFixed(1) : count(rate)} tokens/s`;
  if (!ending && !reply) yield "being answered in another tab";
  if (!ending && reply && reasoning && !text) yield "thinking";
  if (ending === "stop" && !text) yield "the answer was empty";
  if (ending in ENDINGS) yield ENDINGS[ending];
}
