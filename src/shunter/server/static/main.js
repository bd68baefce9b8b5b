// Follows the server: which models it has, what its engine is doing, and whether it answers at all.

import { ApiFailure } from "./api.js";
import { $, button, element, sleep } from "./dom.js";
import "./ime.js";
import { askForKey } from "./key.js";
import { ExpertMap } from "./shell/experts.js";
import { Gauges } from "./shell/gauges.js";
import { Models, isLoaded } from "./shell/models.js";
import { sidebar, startPanels } from "./shell/panels.js";
import { showView } from "./shell/views.js";

const BUSY_INTERVAL_MS = 250;
const IDLE_INTERVAL_MS = 2000;
const PATIENCE_MS = 5000;

const gauges = new Gauges();
const experts = new ExpertMap();
const models = new Models({ onChange: (model) => showView(model, shell), onActivity: hasten });
let wake = () => {};

/** What a view is given, beside its container and its model. */
const shell = {
  /** Hastens the next look at the engine. With the id of a reply, the map of experts follows it. */
  activity(replyId) {
    if (replyId) experts.follow(replyId);
    hasten();
  },
  /** Resolves to the model's card as it is now, once the model is loaded. */
  ready: (signal) => models.ready(signal),
  choose: (id) => models.choose(id),
  suggest: (id) => models.suggest(id),
  sidebar,
  panel: $("#view-panel"),
};

function hasten() {
  wake();
}

/** Resolves to whether anything is running. */
async function look() {
  const signal = AbortSignal.timeout(PATIENCE_MS);
  const model = await models.refresh(signal);
  if (!isLoaded(model)) {
    gauges.clear();
    experts.clear();
    return model.status.value === "loading";
  }
  const [busy] = await Promise.all([gauges.refresh(model, signal), experts.refresh(model, signal)]);
  return busy;
}

function showTrouble(error) {
  const message = error && wordsFor(error);
  if (($("#trouble p")?.textContent ?? null) === message) return;
  const parts = error ? [element("p", {}, message)] : [];
  if (error?.status === 401) {
    parts.push(button("", "Enter the key", () => askForKey({ again: true }).then(hasten)));
  }
  $("#trouble").replaceChildren(...parts);
}

function wordsFor(error) {
  if (error instanceof ApiFailure && !error.unreachable) return error.message;
  return "The server is not answering. This page will carry on when it is back.";
}

$("#unstarted").remove();
startPanels(hasten);
addEventListener("visibilitychange", hasten);
for (let first = true; ; first = false) {
  const woken = new Promise((resolve) => (wake = resolve));
  let busy = false;
  try {
    // The time may have gone on waiting for the key, so a look that ran out of it is taken again.
    const again = (error) => (error.name === "TimeoutError" ? look() : Promise.reject(error));
    if (first || !document.hidden) {
      busy = await look().catch(again);
      showTrouble(null);
    }
  } catch (error) {
    if (!(error instanceof ApiFailure || error instanceof DOMException)) reportError(error);
    gauges.clear();
    showTrouble(error.code === "model_not_loaded" ? null : error);
  }
  await Promise.race([woken, sleep(busy ? BUSY_INTERVAL_MS : IDLE_INTERVAL_MS)]);
}
