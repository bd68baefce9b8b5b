// An answer while it arrives. Events only add to its message: drawing and saving have their own pace.

import { call, eventsOf } from "../api.js";
import { wordsFor } from "./refusals.js";
import { requestFor } from "./request.js";
import { storeEvents } from "./store.js";

const CHECKPOINT_MS = 1000;
/** An unfinished answer that has not been saved for this long has lost its tab. */
export const ABANDONED_MS = 5000;

const STREAM = {
  stream: true,
  stream_options: { include_usage: true, continuous_usage_stats: true },
  return_progress: true,
};

export class Reply {
  /** "sending", "queued", "reading" or "writing". */
  stage = "sending";
  /** The newest `prompt_progress`. */
  progress = null;
  began = performance.now();
  #firstToken = null;
  #finish = "stop";
  #controller = new AbortController();
  #conversation;
  #shell;
  #onNews;

  constructor(conversation, question, model, shell, onNews) {
    this.#conversation = conversation;
    this.#shell = shell;
    this.#onNews = onNews;
    this.hasImages = question.images.length > 0;
    this.message = conversation.add(question.id, {
      role: "assistant",
      text: "",
      reasoning: "",
      model: model.id,
      settings: conversation.record.settings,
      updated: Date.now(),
    });
  }

  stop() {
    this.#controller.abort();
  }

  /** Resolves at the end, to the failure if there was one. */
  async run() {
    const checkpoints = setInterval(() => this.#save(), CHECKPOINT_MS);
    const { signal } = this.#controller;
    storeEvents.addEventListener("leaving", () => this.#end("interrupted"), { signal });
    try {
      await this.#receive();
      this.#end(this.#finish);
    } catch (error) {
      if (signal.aborted) return void this.#end("stopped");
      this.message.error = wordsFor(error, this.message.window);
      this.#end("failed");
      return error;
    } finally {
      clearInterval(checkpoints);
      this.#shell.activity();
    }
  }

  async #receive() {
    const { message } = this;
    const { signal } = this.#controller;
    const model = await this.#shell.ready(signal);
    Object.assign(message, {
      model: model.id,
      window: model.max_model_len,
      lastMessageOnly: Boolean(model.last_message_only),
      slides: Boolean(model.window_slides),
    });
    const request = requestFor(this.#conversation.pathTo(message.parent), message);
    const response = await call("v1/chat/completions", { ...request, ...STREAM }, signal);
    message.losses = lossesIn(response.headers.get("x-shunter-shortened"));
    this.stage = "queued";
    let id = null;
    for await (const event of eventsOf(response, signal)) {
      if (!id) this.#shell.activity((id = event.id));
      this.#absorb(event);
      this.#onNews();
    }
  }

  #absorb({ choices: [choice], usage, prompt_progress: progress }) {
    const { message } = this;
    const { content, reasoning } = choice?.delta ?? {};
    message.text += content ?? "";
    message.reasoning += reasoning ?? "";
    if (choice?.finish_reason === "length") this.#finish = "length";
    if (progress) Object.assign(this, { progress, stage: "reading" });
    if (content || reasoning || usage?.completion_tokens) this.stage = "writing";
    if (!usage) return;
    message.promptTokens = usage.prompt_tokens;
    message.tokens = usage.completion_tokens;
    if (!message.tokens) return;
    const now = performance.now();
    this.#firstToken ??= { at: now, tokens: message.tokens };
    message.seconds = (now - this.began) / 1000;
    const since = (now - this.#firstToken.at) / 1000;
    // Events that came in one read say nothing of the pace.
    if (since > 0.1) message.rate = (message.tokens - this.#firstToken.tokens) / since;
  }

  #end(ending) {
    if (this.message.ending) return;
    this.message.ending = ending;
    this.#controller.abort();
    this.#save();
  }

  #save() {
    this.message.updated = Date.now();
    this.#conversation.change({ messages: { [this.message.id]: this.message } });
    this.#onNews();
  }
}

/** The header reads `cut_messages=1, dropped_characters=2`, and is absent if all was read. */
function lossesIn(header) {
  const pairs = [...(header ?? "").matchAll(/(\w+)=(\d+)/g)];
  return Object.fromEntries(pairs.map(([, name, number]) => [name, Number(number)]));
}
