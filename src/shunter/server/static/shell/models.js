// The server's models and adapters, and the one that this tab talks to.

import { ApiFailure, json } from "../api.js";
import { $, button, element, setText } from "../dom.js";
import { recall, remember } from "../tab.js";

const STATUSES = { unloaded: "Not loaded", loading: "Loading…", failed: "Failed to load" };

/** A server of one model gives no status. */
export const isLoaded = (model) => (model.status?.value ?? "loaded") === "loaded";

export class Models {
  #cards = [];
  #current = null;
  #asked = 0;
  #shown = 0;
  #onChange;
  #onActivity;

  constructor({ onChange, onActivity }) {
    this.#onChange = onChange;
    this.#onActivity = onActivity;
    $("#picker").onchange = ({ target }) => this.choose(target.value);
    $("#load").onclick = () => {
      $("#picker").focus();
      this.ready().catch((error) => tell(error.message));
    };
  }

  /** Resolves to the current model's card. */
  async refresh(signal) {
    const turn = ++this.#asked;
    const { data } = await json("v1/models", undefined, signal);
    if (!data.length) throw new ApiFailure("The server has no model.", { status: 503 });
    if (turn < this.#shown) return this.#current;
    this.#shown = turn;
    this.#list(data);
    const former = this.#current?.id;
    const card = this.#find(former ?? recall("model")) ?? data.find(isLoaded) ?? data[0];
    if (former && former !== card.id) {
      tell(`The server no longer has ${former}. This page now talks to ${card.id}.`);
    }
    this.#show(card);
    return card;
  }

  /** Does nothing for a model that the server lacks. */
  choose(id) {
    const card = this.#find(id);
    if (!card) return;
    remember("model", id);
    this.#show(card);
    this.#onActivity();
  }

  /** As `choose`, unless this tab has chosen or used a model. */
  suggest(id) {
    if (!recall("model")) this.choose(id);
  }

  async ready(signal) {
    const card = await this.refresh(signal);
    remember("model", card.id);
    if (isLoaded(card)) return card;
    const loading = json("models/load", { model: card.parent ?? card.id }, signal);
    this.#show({ ...card, status: { value: "loading" } });
    await loading.finally(this.#onActivity);
    await this.refresh(signal);
    return this.#find(card.id) ?? card;
  }

  #find(id) {
    return this.#cards.find((card) => card.id === id);
  }

  #list(cards) {
    const picker = $("#picker");
    const label = ({ id, parent }) => (parent ? `${id} (adapter of ${parent})` : id);
    // Replacing the options would close an open list.
    if (String(cards.map(label)) !== String(this.#cards.map(label))) {
      picker.replaceChildren(...cards.map((card) => new Option(label(card), card.id)));
    }
    picker.hidden = cards.length < 2;
    $("#model").hidden = !picker.hidden;
    this.#cards = cards;
  }

  #show(card) {
    if (JSON.stringify(card) === JSON.stringify(this.#current)) {
      if ($("#picker").selectedOptions[0]?.value !== card.id) $("#picker").value = card.id;
      return;
    }
    this.#current = card;
    document.title = `${card.id} · Shunter`;
    $("#model").textContent = $("#model").title = $("#picker").value = card.id;
    setText($("#model-status"), STATUSES[card.status?.value] ?? "");
    $("#model-status").title = card.status?.error ?? "";
    $("#load").hidden = isLoaded(card) || card.status.value === "loading";
    this.#onChange(card);
  }
}

function tell(text) {
  const dismiss = button("quiet", "Dismiss", () => $("#news").replaceChildren());
  $("#news").replaceChildren(element("p", {}, text), dismiss);
}
