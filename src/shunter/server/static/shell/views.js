// Keeps the view of the model's task on the page.
//
// A view is a module whose `mount(container, model, shell)` builds it and returns `{ unmount }`.
// If that also has `update(model)`, the view stays for another model of the same task.

import * as chat from "../chat/view.js";
import { $, button, element } from "../dom.js";

const VIEWS = {
  text: () => chat,
  decisions: () => import("../decisions/view.js"),
  embeddings: () => import("../embeddings/view.js"),
  reranking: () => import("../embeddings/view.js"),
};

/** A browser does not fetch a module again once that has failed, until the page is reloaded. */
const INCOMPLETE = {
  mount(container) {
    const words = element(
      "p",
      { className: "error", role: "alert" },
      "This page did not load fully.",
    );
    container.append(
      words,
      button("", "Reload", () => location.reload()),
    );
    return {};
  },
};

/** For a model that the server could not open. */
const UNKNOWN = {
  mount(container, model) {
    const words = container.appendChild(element("p", {}));
    function update({ status }) {
      words.className = status?.error ? "error" : "";
      words.textContent = status?.error ?? "Load this model to see what it does.";
    }
    update(model);
    return { update };
  },
};

let shown = null;
let changes = Promise.resolve();

export function showView(model, shell) {
  changes = changes.then(() => show(model, shell)).catch(reportError);
}

async function show(card, shell) {
  const task = card.capabilities?.find((capability) => capability in VIEWS);
  if (shown && shown.task === task) {
    if (shown.view.update) return shown.view.update(card);
    // A model's first load completes its card, under the very request that caused it.
    if (shown.model.id === card.id) return void Object.assign(shown.model, card);
  }
  const { mount } = task ? await Promise.resolve(VIEWS[task]()).catch(() => INCOMPLETE) : UNKNOWN;
  shown?.view.unmount?.();
  shown = null;
  shell.sidebar.fill();
  shell.panel.replaceChildren();
  const container = element("section", {
    id: "view",
    ariaLabel: task === "text" ? "Chat" : "Console",
  });
  $("#view").replaceWith(container);
  const model = { ...card };
  shown = { task, model, view: await mount(container, model, shell) };
}
