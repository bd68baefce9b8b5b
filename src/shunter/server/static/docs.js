// Shows the server's OpenAPI document in RapiDoc, and gives its requests the key and a Stop.

import { UNREACHABLE, json } from "./api.js";
import { $, element, failure, sleep } from "./dom.js";
import "./ime.js";
import { askForKey, authorization } from "./key.js";
import DOMPurify from "./vendor/dompurify/purify.es.mjs";
import "./vendor/rapidoc/rapidoc-min.js";

const STREAM_TAIL = 4000;
const FRAME_MS = 100;

// RapiDoc parses the document's Markdown into plain strings, which the page's policy would refuse.
window.trustedTypes?.createPolicy("default", { createHTML: (html) => DOMPurify.sanitize(html) });

const reference = $("rapi-doc");
let running = null;

function say(...nodes) {
  $("#news > div").replaceChildren(...nodes);
  $("#stream").hidden = true;
}

// RapiDoc has no hook on a reply. It shows a stream only at its end, and a failure in the
// browser's words.
const { fetch } = window;
window.fetch = async (request, options) => {
  const response = await fetch(request, options).catch((error) => {
    throw options?.signal?.aborted ? error : new Error(UNREACHABLE);
  });
  if (response.headers.get("content-type")?.startsWith("text/event-stream")) {
    // RapiDoc reads the same stream, and reports how it ends.
    showStream(response.clone()).catch(() => {});
  }
  return response;
};

/** Shows the newest events for as long as the request runs. */
async function showStream(response) {
  const [request, box] = [running, $("#stream")];
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let [tail, drawing] = ["", null];
  for (let part; !(part = await reader.read()).done; ) {
    tail = (tail + part.value).slice(-STREAM_TAIL);
    drawing ??= sleep(FRAME_MS).then(() => {
      drawing = null;
      if (running !== request) return;
      Object.assign(box, { hidden: false, textContent: tail });
      box.scrollTop = box.scrollHeight;
    });
  }
}

async function load() {
  $("#retry").hidden = true;
  say(element("p", { className: "hint" }, "Loading…"));
  try {
    const document = await json("openapi.json");
    for (const { responses } of Object.values(document.paths).flatMap(Object.values)) {
      // OpenAPI 3.1 has no place for the schema of one event.
      const stream = responses[200].content["text/event-stream"];
      if (stream) stream.schema = stream["x-event-data"];
    }
    $("#key").hidden = !document.components.securitySchemes;
    // Relative to the page, so that requests keep a proxy's prefix.
    document.servers = [{ url: new URL(".", location).href.slice(0, -1) }];
    await reference.loadSpec(document);
    say();
  } catch (error) {
    say(failure(error));
    $("#retry").hidden = false;
  }
}

// This stands in the curl commands, so that the key is never on the screen.
reference.addEventListener("spec-loaded", () => reference.setApiKey("key", "YOUR_KEY"));

reference.addEventListener("before-try", (event) => {
  const { request, controller } = event.detail;
  if (request.headers.has("Authorization")) request.headers.set("Authorization", authorization());
  running = { controller, button: event.composedPath()[0].shadowRoot.activeElement };
  say(element("p", { className: "hint" }, "Waiting for the reply to end."));
  $("#stop").hidden = false;
  // The button that was pressed is disabled meanwhile, and would drop the focus.
  $("#news").tabIndex = -1;
  $("#news").focus();
});

for (const type of ["after-try", "request-aborted"]) {
  reference.addEventListener(type, ({ detail: { err, response } }) => {
    const button = $("#news").contains(document.activeElement) ? running?.button : null;
    running = null;
    $("#stop").hidden = true;
    if (type === "request-aborted") say(element("p", { className: "unseen" }, "Stopped."));
    else if (err) say(failure({ message: UNREACHABLE }));
    else say(element("p", { className: "unseen" }, `The server answered ${response.status}.`));
    requestAnimationFrame(() => button?.focus({ preventScroll: true }));
    if (response?.status === 401) askForKey({ again: true });
  });
}

/** RapiDoc leaves some controls unnamed or small, and scrolling text out of a keyboard's reach. */
function mend(root) {
  const look = () => {
    for (const node of root.querySelectorAll("*")) {
      if (node.shadowRoot && !mended.has(node)) {
        mended.add(node);
        mend(node.shadowRoot);
      }
      if (node.matches("textarea")) node.ariaLabel ??= "Request body";
      if (node.matches("input[data-pname]")) node.ariaLabel = node.dataset.pname;
      if (node.matches("[part~=anchor-param-example]")) node.style.minHeight = "24px";
      if (node.matches("[part=btn-navbar]")) node.ariaLabel = "Routes";
      if (node.matches("pre")) node.tabIndex = 0;
    }
  };
  new MutationObserver(look).observe(root, { childList: true, subtree: true });
  look();
}
const mended = new WeakSet();
mend(reference.shadowRoot);

$("#stop").onclick = () => running?.controller.abort();
$("#retry").onclick = load;
$("#key").onclick = () => askForKey({ again: true });
addEventListener("keydown", ({ key }) => {
  if (key !== "Escape") return;
  if (running) running.controller.abort();
  else if ($("#retry").hidden) say();
});
$("#unstarted").remove();
load();
