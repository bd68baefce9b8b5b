// The path of a conversation on the screen. It follows a growing answer, until the reader scrolls up.

import { arrange, element, setText } from "../dom.js";
import { iconButton } from "../icons.js";
import { AnswerView } from "./answer.js";
import { marksOf } from "./losses.js";
import { QuestionView } from "./question.js";

const NEAR_THE_END_PX = 24;

export class Transcript {
  #turns = element("div", { id: "turns" });
  #systemText = element("p", { className: "text", dir: "auto" });
  #systemTitle = element("summary", {});
  #system = element("details", {}, this.#systemTitle, this.#systemText);
  #greeting = element("p", {});
  #empty = element(
    "div",
    { className: "empty" },
    this.#greeting,
    element("p", { className: "hint" }, "Chats are kept in this browser."),
  );
  #content = element("div", {}, this.#system, this.#empty, this.#turns);
  #scroller = element(
    "div",
    { id: "transcript", role: "group", ariaLabel: "Messages", tabIndex: 0 },
    this.#content,
  );
  #jump = iconButton("down", "Go to the end", () => {
    this.follow();
    this.#scroller.focus();
  });
  node = element("div", { className: "transcript" }, this.#scroller, this.#jump);
  /** By message id: its `view`, and the `state` that it was last shown in. */
  #shown = new Map();
  #following = true;
  #top = 0;
  #actions;

  constructor(actions) {
    this.#actions = actions;
    this.#jump.hidden = true;
    const resized = new ResizeObserver(() => (this.#following ? this.follow() : this.#scrolled()));
    resized.observe(this.#content);
    resized.observe(this.#scroller);
    this.#scroller.onscroll = () => this.#scrolled();
    // Opening something to read it is no reason to be carried past it.
    this.#content.addEventListener("click", ({ target }) => {
      if (target.closest("summary") && !this.#turns.lastChild?.contains(target)) this.stay();
    });
  }

  open() {
    this.#shown.clear();
    this.#following = true;
  }

  follow() {
    this.#following = this.#jump.hidden = true;
    this.#scroller.scrollTop = this.#scroller.scrollHeight;
    this.#top = this.#scroller.scrollTop;
  }

  stay() {
    this.#following = false;
  }

  viewOf(message) {
    return this.#shown.get(message.id)?.view;
  }

  show(conversation, path, children, model) {
    const { reply, record } = conversation;
    const marks = marksOf(path);
    const busy = path.at(-1)?.role === "assistant" && !path.at(-1).ending;
    const shown = new Map();
    for (const message of path) {
      const View = message.role === "user" ? QuestionView : AnswerView;
      const old = this.#shown.get(message.id);
      const view = old?.view ?? new View(message, this.#actions, conversation.id);
      const [siblings, mark] = [children.get(message.parent), marks.get(message.id)];
      const own = reply?.message === message ? reply : null;
      // Of a long chat, only the last message changes from one frame to the next.
      const state = [message, message.ending, siblings.length, mark?.words, busy, model.id, own];
      if (own || state.some((part, index) => part !== old?.state[index])) {
        view.show(message, { siblings, mark, busy, reply: own, model });
      }
      shown.set(message.id, { view, state });
    }
    this.#shown = shown;
    arrange(
      this.#turns,
      [...shown.values()].map(({ view }) => view.node),
    );

    const system = (!model.last_message_only && record.settings.system?.trim()) || "";
    this.#system.hidden = !system;
    const unread = path.findLast(({ losses }) => losses)?.settings.system?.trim() !== system;
    setText(this.#systemTitle, `System message${unread ? ", for the next answer" : ""}`);
    setText(this.#systemText, system);
    this.#empty.hidden = path.length > 0;
    setText(this.#greeting, `Chat with ${model.id}`);
  }

  #scrolled() {
    const { scrollTop, scrollHeight, clientHeight } = this.#scroller;
    const distance = scrollHeight - scrollTop - clientHeight;
    // An answer grows between a scroll and its event, so only a move upwards is the reader's.
    if (scrollTop < this.#top && distance > 2) this.#following = false;
    else if (distance < NEAR_THE_END_PX) this.#following = true;
    this.#top = scrollTop;
    this.#jump.hidden = this.#following || distance < NEAR_THE_END_PX;
  }
}
