// The engine's live figures, for all of its clients together.

import { json, pathFor } from "../api.js";
import { $, count, element, percent } from "../dom.js";

const RATE_WINDOW_SECONDS = 1;
const NAMES = ["Tokens/s", "Running", "Queued", "KV in use", "KV cached", "Served"];

export class Gauges {
  #recent = [];
  #model = null;

  constructor() {
    this.clear();
  }

  /** Resolves to whether the engine is busy. */
  async refresh(model, signal) {
    const monitor = await json(pathFor("v1/monitor", model), undefined, signal);
    const past = this.#model === model.id ? this.#recent : [];
    const fresh = past.filter((old) => monitor.timestamp - old.timestamp < RATE_WINDOW_SECONDS);
    this.#model = model.id;
    this.#recent = [...(fresh.length ? fresh : past.slice(-1)), monitor];
    show(figures(monitor, rate(this.#recent[0], monitor)));
    return monitor.active_requests > 0;
  }

  /** For an engine that is not there to ask. */
  clear() {
    this.#recent = [];
    show(NAMES.map((name) => [name, "–"]));
  }
}

function rate(earlier, later) {
  const tokens = later.engine.total_tokens_generated - earlier.engine.total_tokens_generated;
  return tokens > 0 ? tokens / (later.timestamp - earlier.timestamp) : 0;
}

function figures({ scheduler, kv_cache: pool, engine: { backend }, requests_served }, speed) {
  const values = [
    count(speed),
    count(scheduler.running),
    count(scheduler.pending),
    percent(pool.pool_usage),
    percent(pool.prefix_cached_blocks / Math.max(1, pool.num_blocks)),
    count(requests_served),
  ];
  const streamed = "expert_cache_hit_rate" in backend && {
    "Expert hits": percent(backend.expert_cache_hit_rate),
    "Cache MB": count(backend.expert_cache_bytes / 2 ** 20),
    "Read MB": count(backend.expert_read_bytes / 2 ** 20),
  };
  return [...NAMES.map((name, index) => [name, values[index]]), ...Object.entries(streamed)];
}

function show(gauges) {
  const gauge = ([name, value]) =>
    element("div", {}, element("dt", {}, name), element("dd", {}, value));
  $("#gauges").replaceChildren(...gauges.map(gauge));
}
