// The chat: which conversation is open, and what the user's actions do to it.

import { $, button, element, setText } from "../dom.js";
import { recall, remember } from "../tab.js";
import { Composer } from "./composer.js";
import { Conversation } from "./conversation.js";
import { forgetDrafts } from "./drafts.js";
import { ChatList } from "./list.js";
import { noticesOf } from "./losses.js";
import { showPrompt } from "./prompt.js";
import { couldBeCut } from "./refusals.js";
import { ABANDONED_MS, Reply } from "./reply.js";
import { samplingOf } from "./sampling.js";
import { ContextMeter, Settings } from "./settings.js";
import { loadChat, storeEvents, trouble } from "./store.js";
import { Transcript } from "./transcript.js";

/** A stream is drawn at most this often, and rests for several times as long as drawing took. */
const FRAME_MS = 40;
const REST = 4;

/** The conversations that this tab is answering, by id. They go on while another is open. */
const answering = new Map();
/** Tells the view, if there is one, that an answer has grown. */
let onNews = () => {};

export async function mount(container, model, shell) {
  const view = new ChatView(container, model, shell);
  await view.start();
  return view;
}

class ChatView {
  #mounted = new AbortController();
  #settings = new Settings();
  #context = new ContextMeter();
  #trouble = element("p", { className: "error", role: "alert" });
  #announcer = element("p", { className: "unseen", role: "status" });
  #transcript = new Transcript({
    edit: (question, edited) => this.#ask(question.parent, edited),
    regenerate: (answer) => this.#regenerate(answer),
    choose: (message, direction) => this.#choose(message, direction),
    inspect: (answer) => showPrompt(this.#conversation, answer, this.#model),
  });
  #composer = new Composer({
    onSend: () => this.#send(),
    onStop: () => this.#conversation.reply.stop(),
    signal: this.#mounted.signal,
  });
  #list = new ChatList({ onNew: () => this.#startAnother(), onOpen: () => this.#uncover() });
  #conversation = null;
  #container;
  #model;
  #shell;
  #nextFrame = null;
  #restUntil = 0;
  #watchdog = null;

  constructor(container, model, shell) {
    this.#container = container;
    this.#model = model;
    this.#shell = shell;
  }

  async start() {
    await this.#list.load();
    this.#open((await this.#find(location.hash.slice(1) || recall("chat"))) ?? this.#blank());
    this.#shell.suggest(this.#conversation.record.model);
    this.#container.classList.add("chat");
    this.#container.append(
      this.#transcript.node,
      this.#trouble,
      this.#composer.node,
      this.#announcer,
    );
    this.#shell.sidebar.fill(...this.#list.nodes);
    this.#shell.panel.append(this.#context.node, this.#settings.node);
    if (document.activeElement !== $("#picker")) this.#composer.field.focus();

    const listen = (target, type, listener) =>
      target.addEventListener(type, listener, { signal: this.#mounted.signal });
    listen(storeEvents, "change", ({ detail }) => this.#changed(detail));
    listen(storeEvents, "remove", ({ detail }) => this.#removed(detail));
    listen(storeEvents, "trouble", () => this.#draw());
    listen(window, "hashchange", () => this.#navigate());
    listen(window, "keydown", (event) => {
      const taken = event.defaultPrevented || $("dialog[open]");
      if (event.key === "Escape" && !taken) this.#conversation.reply?.stop();
    });
    onNews = () => this.#drawSoon();
  }

  update(model) {
    this.#model = model;
    this.#draw();
  }

  unmount() {
    this.#mounted.abort();
    onNews = () => {};
  }

  // Which conversation is open

  async #find(id) {
    if (answering.has(id)) return answering.get(id);
    const whole = id && (await loadChat(id));
    return whole ? new Conversation(whole) : null;
  }

  /** It starts with the settings that were last in use. */
  #blank() {
    return Conversation.blank((this.#conversation?.record ?? this.#list.latest)?.settings ?? {});
  }

  #open(conversation, { push = false } = {}) {
    this.#conversation = conversation;
    history[push ? "pushState" : "replaceState"](null, "", `#${conversation.id}`);
    remember("chat", conversation.id);
    this.#list.current = conversation.id;
    for (const part of [this.#transcript, this.#composer, this.#settings]) part.open(conversation);
    this.#draw();
  }

  async #navigate() {
    const id = location.hash.slice(1);
    const conversation = await this.#find(id);
    if (id !== location.hash.slice(1)) return;
    this.#open(conversation ?? this.#blank());
    this.#shell.choose(conversation?.record.model);
  }

  #startAnother() {
    if (!this.#conversation.isEmpty) this.#open(this.#blank(), { push: true });
    this.#uncover();
  }

  #uncover() {
    this.#shell.sidebar.dismiss();
    this.#composer.field.focus();
  }

  #changed({ id, change, remote }) {
    this.#list.apply(id, change.chat);
    const conversation = this.#conversation.id === id ? this.#conversation : answering.get(id);
    if (remote) {
      // Each tab keeps its own draft, and its own place in the tree.
      const { draft, leaf, ...chat } = change.chat;
      conversation?.apply({ chat, messages: change.messages });
    } else {
      conversation?.apply(change);
    }
    if (conversation === this.#conversation) this.#drawSoon();
  }

  #removed({ id, remote }) {
    this.#list.remove(id);
    forgetDrafts(id);
    answering.get(id)?.reply.stop();
    if (id !== this.#conversation.id) return;
    const { question } = this.#composer;
    this.#open(this.#blank());
    if (remote && question) this.#composer.question = question;
  }

  // Asking

  #send(options) {
    const { question } = this.#composer;
    if (!question) return;
    const parent = this.#conversation.path().at(-1);
    // A question whose answer was never stored is followed by a version of itself.
    const above = parent?.role === "user" ? parent.parent : (parent?.id ?? null);
    if (this.#ask(above, { ...question, ...options }, { composed: true })) {
      this.#composer.question = { text: "", images: [] };
      this.#draw();
    }
  }

  /** Returns whether it was sent. */
  #ask(parent, question, options) {
    if (!this.#mayAsk()) return false;
    this.#answer(this.#conversation.add(parent, { role: "user", ...question }), options);
    return true;
  }

  #regenerate(answer) {
    if (!this.#mayAsk()) return;
    const conversation = this.#conversation;
    const worthless = !answer.text && !answer.reasoning && !conversation.children().has(answer.id);
    if (worthless) conversation.takeBack(answer);
    this.#answer(conversation.messages.get(answer.parent));
  }

  #mayAsk() {
    const { reply, record } = this.#conversation;
    if (reply) return false;
    const last = this.#conversation.path().at(-1);
    if (last?.role === "assistant" && !last.ending) {
      this.#composer.fail("Another tab is answering in this chat. Wait for it to end.", {
        marks: false,
      });
      return false;
    }
    this.#composer.clearFailure();
    this.#settings.clearFailure();
    try {
      samplingOf(record.settings);
      return true;
    } catch (error) {
      this.#settings.fail(error);
      return false;
    }
  }

  async #answer(question, { composed = false } = {}) {
    const conversation = this.#conversation;
    const reply = new Reply(conversation, question, this.#model, this.#shell, () => onNews());
    conversation.reply = reply;
    conversation.change({ chat: { model: this.#model.id } });
    answering.set(conversation.id, conversation);
    setText(this.#announcer, "");
    this.#draw();
    this.#transcript.follow();
    this.#composer.field.focus();

    const error = await reply.run();
    conversation.reply = null;
    answering.delete(conversation.id);
    if (conversation !== this.#conversation || this.#mounted.signal.aborted) return onNews();
    const { message } = reply;
    if (error?.status >= 400 && error.status < 500)
      this.#refused(error, question, message, composed);
    else setText(this.#announcer, [message.text, ...noticesOf(message), message.error].join(" "));
    this.#draw();
  }

  /** A question that was refused goes back to the composer, unless something else is there by now. */
  #refused(error, question, answer, composed) {
    const returns = composed && !this.#composer.question;
    if (returns) {
      this.#conversation.takeBack(question, answer);
      this.#composer.question = question;
    }
    if (this.#settings.fail(error)) return;
    const resend = returns
      ? () => this.#send({ cut: true })
      : () =>
          this.#ask(question.parent, { text: question.text, images: question.images, cut: true });
    const remedy = couldBeCut(error) && button("", "Cut it to fit and send", resend);
    const marks = returns && Boolean(error.param?.startsWith("messages"));
    if (returns || remedy)
      this.#composer.fail(returns ? answer.error : "That was too long.", { marks, remedy });
    else setText(this.#announcer, answer.error);
  }

  #choose(message, direction) {
    this.#transcript.stay();
    this.#conversation.change({ chat: { leaf: message.id } });
    this.#draw();
    this.#transcript.viewOf(message).versions[direction].focus();
  }

  // Drawing

  /** However fast tokens come, most of the time is left for the user. A hidden tab draws nothing. */
  #drawSoon() {
    this.#nextFrame ??= setTimeout(
      () => {
        requestAnimationFrame(() => {
          const began = performance.now();
          this.#nextFrame = null;
          this.#draw();
          // This runs once the browser has laid out and painted.
          setTimeout(() => {
            this.#restUntil = began + Math.max(FRAME_MS, (1 + REST) * (performance.now() - began));
          });
        });
      },
      Math.min(1000, this.#restUntil - performance.now()),
    );
  }

  #draw() {
    if (this.#mounted.signal.aborted) return;
    const conversation = this.#conversation;
    this.#noticeAbandoned();
    const children = conversation.children();
    const path = conversation.path(children);
    this.#transcript.show(conversation, path, children, this.#model);
    this.#context.show(
      path.findLast((message) => message.promptTokens),
      this.#model,
    );
    this.#composer.show(this.#model);
    this.#settings.show(this.#model);
    this.#trouble.hidden = !trouble;
    setText(this.#trouble, trouble);
  }

  /** An answer whose tab crashed has no ending. That is not saved, in case the tab only slept. */
  #noticeAbandoned() {
    const { messages, reply } = this.#conversation;
    clearTimeout(this.#watchdog);
    for (const message of messages.values()) {
      if (message.role === "user" || message.ending || message === reply?.message) continue;
      if (Math.abs(Date.now() - message.updated) > ABANDONED_MS) {
        messages.set(message.id, { ...message, ending: "interrupted" });
      } else {
        this.#watchdog = setTimeout(() => this.#draw(), ABANDONED_MS / 4);
      }
    }
  }
}
