// The map of the experts that this page's latest answer took.

import { json, pathFor } from "../api.js";
import { $, count } from "../dom.js";

const MAP_HEIGHT = 170;
const TALLEST_ROW = 16;

export class ExpertMap {
  #model = null;
  #replyId = null;
  #report = null;

  constructor() {
    // The map is painted, so it does not follow the page by itself.
    const repaint = () => this.#paint();
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", repaint);
    addEventListener("resize", repaint);
  }

  follow(replyId) {
    this.#replyId = replyId;
  }

  async refresh(model, signal) {
    if (model.id !== this.#model) this.clear();
    this.#model = model.id;
    if (!model.capabilities.includes("experts")) return;
    const path = (query) => pathFor("v1/experts", model, query);
    try {
      this.#report = await json(path(this.#replyId && { id: this.#replyId }), undefined, signal);
    } catch (error) {
      if (error.status !== 404) throw error;
      // The server forgets a reply after many others, and its map stays. Or another model gave it.
      this.#report ??= await json(path(), undefined, signal);
    }
    this.#paint();
  }

  clear() {
    this.#report = null;
    this.#paint();
  }

  #paint() {
    $("#experts").hidden = !this.#report;
    if (this.#report) paint(this.#report);
  }
}

/** A row for each layer and a column for each expert, stronger the more tokens it has taken. */
function paint({ counts_by_layer: layers, num_experts, total_tokens, latest }) {
  const canvas = $("#experts canvas");
  const width = canvas.clientWidth / num_experts;
  const height = Math.min(TALLEST_ROW, MAP_HEIGHT / layers.length);
  canvas.height = height * layers.length * devicePixelRatio;
  canvas.width = width * num_experts * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  const gap = Math.min(width, height) >= 4 ? 1 : 0;
  const cell = (layer, expert) => [expert * width, layer * height, width - gap, height - gap];

  const { color, outlineColor } = getComputedStyle(canvas);
  pen.fillStyle = color;
  layers.forEach((counts, layer) => {
    const most = Math.max(1, ...counts);
    counts.forEach((tokens, expert) => {
      pen.globalAlpha = 0.08 + 0.92 * (tokens / most);
      pen.fillRect(...cell(layer, expert));
    });
  });

  pen.globalAlpha = 1;
  pen.fillStyle = outlineColor;
  for (const { layer, experts } of latest?.routes ?? []) {
    for (const expert of experts) {
      const [x, y, w, h] = cell(layer, expert);
      const side = Math.max(1, Math.min(w, h) / 2);
      pen.fillRect(x + (w - side) / 2, y + (h - side) / 2, side, side);
    }
  }
  $("#experts p").textContent =
    `${layers.length} layers by ${num_experts} experts, ${count(total_tokens)} tokens routed.` +
    (latest ? " Dots mark the latest." : "");
}
