// The conversation: composing, streaming, stopping, and what the rolling context did to it.

import { events } from "./api.js";
import { $, count, element, failure, notice } from "./dom.js";

/** Each turn is a `message`, as the API takes it, and the `node` that shows it. */
let turns = [];
let answering = null;

export function startChat(model, onActivity) {
  for (const part of ["#chat", "#context", "#sampling"]) $(part).hidden = false;
  $("#attach").hidden = !model.capabilities.includes("images");
  $("#context meter").max = model.max_model_len;
  showContext(0);
  $("#message").focus();

  $("#composer").onsubmit = (event) => {
    event.preventDefault();
    if (!answering && $("#sampling").reportValidity()) exchange(onActivity);
  };
  $("#message").onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    $("#composer").requestSubmit();
  };
  $("#stop").onclick = () => answering.abort();
  $("#clear").onclick = () => {
    turns = [];
    $("#transcript").replaceChildren();
    showContext(0);
  };
  $("#attach").onclick = () => $("#files").click();
  $("#files").onchange = ({ target }) => {
    [...target.files].forEach(attach);
    target.value = "";
  };
}

function attach(file) {
  const reader = new FileReader();
  reader.onload = () => {
    const image = element("img", { src: reader.result, alt: file.name });
    const button = element("button", { type: "button", title: "Remove this image" }, image);
    button.onclick = () => button.remove();
    $("#attachments").append(button);
  };
  reader.readAsDataURL(file);
}

async function exchange(onActivity) {
  const question = takeQuestion();
  if (!question) return;
  const answer = new Answer();
  turns.push(question);
  $("#transcript").append(question.node, answer.node);
  answer.node.scrollIntoView({ block: "nearest" });
  setAnswering(new AbortController());
  try {
    for await (const event of events("v1/chat/completions", request(), answering.signal)) {
      if (event.id !== answer.id) onActivity((answer.id = event.id));
      keepingTheEndInView(() => answer.absorb(event));
    }
  } catch (error) {
    if (error.name === "AbortError") answer.footer.append(" · stopped");
    else keepingTheEndInView(() => answer.node.append(failure(error)));
  }
  // A question that got no answer is left out from now on, or a bad one would fail every turn.
  if (answer.text.data) turns.push(answer);
  else turns.pop();
  setAnswering(null);
  onActivity();
}

function takeQuestion() {
  const text = $("#message").value;
  const images = [...$("#attachments").querySelectorAll("img")];
  if (!text.trim() && !images.length) return null;
  $("#message").value = "";
  $("#attachments").replaceChildren();
  const parts = images.map(({ src }) => ({ type: "image_url", image_url: { url: src } }));
  return {
    message: { role: "user", content: images.length ? [...parts, { type: "text", text }] : text },
    node: element("article", { className: "turn user" }, ...images, element("p", {}, text)),
  };
}

function request() {
  const system = $("#system").value.trim();
  const settings = [...new FormData($("#sampling"))].filter(([, value]) => value !== "");
  return {
    ...Object.fromEntries(settings.map(([name, value]) => [name, Number(value)])),
    messages: [
      ...(system ? [{ role: "system", content: system }] : []),
      ...turns.map((turn) => turn.message),
    ],
    stream: true,
    stream_options: { include_usage: true, continuous_usage_stats: true },
  };
}

class Answer {
  text = new Text();
  thought = new Text();
  footer = element("footer", {});
  losses = element("div", {});
  thinking = element(
    "details",
    { hidden: true },
    element("summary", {}, "Reasoning"),
    element("p", {}, this.thought),
  );
  node = element(
    "article",
    { className: "turn assistant" },
    this.losses,
    this.thinking,
    element("p", {}, this.text),
    this.footer,
  );
  sent = performance.now();

  get message() {
    return { role: "assistant", content: this.text.data };
  }

  absorb({ choices: [choice], usage, context_metrics, dropped_characters }) {
    this.text.appendData(choice?.delta.content ?? "");
    this.thought.appendData(choice?.delta.reasoning ?? "");
    this.thinking.hidden = !this.thought.length;
    this.finish ??= choice?.finish_reason;
    if (context_metrics) markShortened((this.context = context_metrics));
    this.droppedCharacters ||= dropped_characters;
    if (context_metrics || dropped_characters) {
      const losses = [...lossesOf(this.context, this.droppedCharacters)];
      this.losses.replaceChildren(...losses.map(notice));
    }
    if (!usage) return;
    const seconds = ((performance.now() - this.sent) / 1000).toFixed(1);
    const ending = this.finish === "length" ? " · reached the limit" : "";
    this.footer.textContent = `${count(usage.completion_tokens)} tokens in ${seconds} s${ending}`;
    showContext(usage.total_tokens, this.context);
  }
}

/** The oldest messages are the ones dropped, and those after them are summarised. */
function markShortened({ dropped_messages: dropped, summarized_messages: summarised }) {
  turns.forEach(({ node }, index) => {
    if (index >= dropped + summarised) delete node.dataset.fate;
    else node.dataset.fate = index < dropped ? "Dropped" : "Summarised";
  });
}

/** What the model did not read of the messages that it was given. */
function* lossesOf(metrics, characters) {
  if (metrics?.cut_messages) {
    yield `The model did not read all of this chat: ${plural(metrics.cut_messages, "message")}` +
      " had to be cut to fit its window.";
  }
  if (characters) {
    yield `The model did not read ${plural(characters, "character")} that its vocabulary lacks.`;
  }
}

const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

function showContext(tokens, metrics) {
  const meter = $("#context meter");
  meter.value = tokens;
  const shortened = metrics?.compressed
    ? ` Shortened by ${count(metrics.tokens_saved)}: ${metrics.summarized_messages} messages` +
      ` summarised, ${metrics.dropped_messages} dropped, ${metrics.cut_messages} cut.`
    : "";
  $("#context p").textContent = `${count(tokens)} of ${count(meter.max)} tokens.${shortened}`;
}

function setAnswering(controller) {
  answering = controller;
  $("#send").hidden = $("#clear").disabled = Boolean(controller);
  $("#stop").hidden = !controller;
}

/** Follows a growing answer, unless the reader has scrolled away from it. */
function keepingTheEndInView(change) {
  const box = $("#transcript");
  const following = box.scrollHeight - box.scrollTop - box.clientHeight < 40;
  change();
  if (following) box.scrollTop = box.scrollHeight;
}
