// What the forms share: a draft that is kept, one request at a time, and the place for its answer.

import { ApiFailure, call, jsonOf } from "../api.js";
import { count, element, loadStyles, notice } from "../dom.js";
import { clearFailures, showFailure } from "../failures.js";
import { recall, remember } from "../tab.js";
import { Mistake } from "./fields.js";

await loadStyles(new URL("form.css", import.meta.url));

const DRAFT_VERSION = 1;

/** What was typed into the form of this name in this tab, if anything. */
export function draftOf(name) {
  const draft = recall(name);
  return draft?.version === DRAFT_VERSION ? draft : null;
}

/**
 * Mounts a form. A `task` has:
 * - `name` and `draft()`: where to keep what was typed, and all of it;
 * - `title`, `fields`, `verb` and `path`;
 * - `prepare()`, which throws a `Mistake` or returns `{ body, show(reply, headers), blame(failure) }`.
 *   `show` yields the answer's nodes, and `blame` may turn an `ApiFailure` into a `Mistake`.
 * A "change" event on the form counts as an edit.
 */
export function mountForm(container, model, shell, task) {
  const submit = element("button", { className: "primary" }, task.verb);
  const stop = element("button", { type: "button", hidden: true }, "Stop");
  const status = element("p", { className: "hint", role: "status" });
  const unkept = notice("The browser did not keep what you typed, so a reload would lose it.");
  // The checks of `prepare` have the form's words, and the browser's own would come first.
  const form = element("form", { noValidate: true }, ...task.fields, unkept);
  form.append(element("div", { className: "actions" }, status, stop, submit));
  const answer = element("section", { className: "outcome", ariaLabel: "Answer" });
  const stale = notice("The form has changed since this answer.");
  unkept.hidden = true;
  container.append(element("div", { className: "task" }, element("h2", {}, task.title), form, answer));

  let running = null;
  let sent = null;
  const typed = () => JSON.stringify(task.draft());

  function edited() {
    unkept.hidden = remember(task.name, { version: DRAFT_VERSION, ...task.draft() });
    stale.hidden = sent === typed();
  }

  function setRunning(controller, words) {
    running = controller;
    if (!running && document.activeElement === stop) submit.focus();
    stop.hidden = !running;
    submit.ariaDisabled = running ? "true" : null;
    status.textContent = words;
    // If the page shrank, it would scroll under the second click of a double click.
    answer.style.minHeight = running ? `${answer.offsetHeight}px` : "";
    answer.replaceChildren(...(running ? [element("progress", { ariaLabel: "Waiting for the model" })] : []));
    shell.activity();
  }

  async function run() {
    const began = performance.now();
    const controller = new AbortController();
    let request;
    clearFailures(form);
    try {
      request = task.prepare();
      sent = typed();
      setRunning(controller, "The model is reading…");
      const response = await call(task.path, { model: model.id, ...request.body }, controller.signal);
      const reply = await jsonOf(response, controller.signal);
      const tokens = reply.usage.input_tokens ?? reply.usage.prompt_tokens;
      const seconds = ((performance.now() - began) / 1000).toFixed(2);
      setRunning(null, `Read ${count(tokens)} tokens in ${seconds} s.`);
      stale.hidden = sent === typed();
      answer.append(stale, ...request.show(reply, response.headers));
      if (document.activeElement === submit) answer.scrollIntoView({ block: "nearest" });
    } catch (error) {
      setRunning(null, controller.signal.aborted ? "Stopped." : "");
      if (controller.signal.aborted) return;
      if (!(error instanceof Mistake || error instanceof ApiFailure)) throw error;
      const { message, field } = (error instanceof ApiFailure && request.blame(error)) || error;
      const shown = field?.isConnected ? field : undefined;
      showFailure(form, { message }, { field: shown }).scrollIntoView({ block: "nearest" });
    }
  }

  function escape(event) {
    if (event.key === "Escape" && !document.querySelector("dialog[open]")) running?.abort();
  }

  form.addEventListener("input", edited);
  form.addEventListener("change", edited);
  form.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    form.requestSubmit();
  });
  form.onsubmit = (event) => {
    event.preventDefault();
    if (!running) run();
  };
  stop.onclick = () => running?.abort();
  document.addEventListener("keydown", escape);
  return {
    unmount() {
      running?.abort();
      document.removeEventListener("keydown", escape);
    },
  };
}
