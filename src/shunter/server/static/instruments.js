// The engine's live figures, and the map of its experts.

import { json } from "./api.js";
import { $, count, element, percent } from "./dom.js";

const BUSY_INTERVAL_MS = 200;
const IDLE_INTERVAL_MS = 2000;
const RATE_WINDOW_SECONDS = 1;
const MAP_HEIGHT = 200;
const TALLEST_ROW = 16;

/**
 * Polls for as long as the page is in view. Returns a function that hastens the next look, and
 * takes the id of a new reply for the map to follow.
 */
export function watchEngine(model) {
  const hasExperts = model.capabilities.includes("experts");
  $("#experts").hidden = !hasExperts;
  let wake = () => {};
  let recent = [];
  let expertsPath = "v1/experts";
  let experts = null;

  async function look() {
    const monitor = await json("v1/monitor");
    const fresh = recent.filter((old) => monitor.timestamp - old.timestamp < RATE_WINDOW_SECONDS);
    recent = [...(fresh.length ? fresh : recent.slice(-1)), monitor];
    showGauges(monitor, rate(recent[0], monitor));
    if (hasExperts) await lookAtExperts();
    return monitor.active_requests > 0;
  }

  async function lookAtExperts() {
    try {
      experts = await json(expertsPath);
    } catch (error) {
      // The server forgets a reply after many others. Its map stays.
      if (error.status !== 404) throw error;
    }
    if (experts) showExperts(experts);
  }

  (async () => {
    for (;;) {
      const woken = new Promise((resolve) => (wake = resolve));
      let busy = false;
      try {
        if (!document.hidden) busy = await look();
        $("#trouble").hidden = true;
      } catch {
        Object.assign($("#trouble"), { textContent: "The server is not answering.", hidden: false });
      }
      await Promise.race([woken, sleep(busy ? BUSY_INTERVAL_MS : IDLE_INTERVAL_MS)]);
    }
  })();
  // The map is painted, so it does not follow the page by itself.
  const hasten = () => wake();
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", hasten);
  addEventListener("resize", hasten);
  addEventListener("visibilitychange", hasten);
  return (replyId) => {
    if (replyId) expertsPath = `v1/experts?id=${encodeURIComponent(replyId)}`;
    hasten();
  };
}

const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

function rate(earlier, later) {
  const tokens = later.engine.total_tokens_generated - earlier.engine.total_tokens_generated;
  return tokens > 0 ? tokens / (later.timestamp - earlier.timestamp) : 0;
}

function showGauges({ scheduler, kv_cache: pool, engine: { backend }, requests_served }, speed) {
  const gauges = {
    "Tokens/s": count(speed),
    Running: count(scheduler.running),
    Queued: count(scheduler.pending),
    "KV in use": percent(pool.pool_usage),
    "KV cached": percent(pool.prefix_cached_blocks / Math.max(1, pool.num_blocks)),
    Served: count(requests_served),
    ...("expert_cache_hit_rate" in backend && {
      "Expert hits": percent(backend.expert_cache_hit_rate),
      "Cache MB": count(backend.expert_cache_bytes / 2 ** 20),
      "Read MB": count(backend.expert_read_bytes / 2 ** 20),
    }),
  };
  const gauge = ([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value));
  $("#gauges").replaceChildren(...Object.entries(gauges).map(gauge));
}

/** A row for each layer and a column for each expert, stronger the more tokens it has taken. */
function showExperts({ counts_by_layer: layers, num_experts, total_tokens, latest }) {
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
