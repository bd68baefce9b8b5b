// The fields of one question, and what they ask.

import { element } from "../dom.js";
import { Mistake, field, fill, input, lineMistake, linesOf, more, read, select, textarea } from "../forms/fields.js";
import { iconButton } from "../icons.js";

const NAMED = "One on each line. A description may follow a colon.";

/** `list` names the box of criteria, which takes from `fewest` to `most` lines. */
export const KINDS = {
  noul: { words: "Yes or no" },
  choice: { words: "One of several", list: "Options", hint: NAMED, fewest: 2, most: 255 },
  score: { words: "Score", list: "Levels", hint: "One on each line, lowest first.", fewest: 2, most: 10 },
  set: { words: "Any of several", list: "Options", hint: NAMED, fewest: 1, most: 255 },
  span: { words: "Spans", list: "Labels", hint: NAMED, fewest: 1, most: 255 },
};
const HEADS = [["", "Automatic"], ["router", "router"], ["broad", "broad"]];

/** An object whose keys stay in order. A plain one puts numbers first, and order moves answers. */
export const ordered = (entries) =>
  new Proxy(Object.fromEntries(entries), { ownKeys: () => entries.map(([key]) => key) });

export class Question {
  controls = {
    kind: select(Object.entries(KINDS).map(([kind, { words }]) => [kind, words])),
    instructions: input({ dir: "auto" }),
    criteria: textarea(3),
    yes: input({ dir: "auto" }),
    no: input({ dir: "auto" }),
    over: select([]),
    threshold: input({ inputMode: "decimal", placeholder: "The model's own" }),
    head: select(HEADS),
    id: input({}),
  };
  #legend = element("legend", {});
  #fields;
  #remove;
  #keys = [];

  constructor(values, onRemove) {
    const controls = this.controls;
    const fields = (this.#fields = {
      kind: field("Kind", controls.kind),
      instructions: field("Question", controls.instructions),
      criteria: field("", controls.criteria),
      over: field("About", controls.over),
      threshold: field("Threshold", controls.threshold),
      yes: field("Yes means", controls.yes),
      no: field("No means", controls.no),
      head: field("Head", controls.head, "For a model that has two."),
      id: field("Id", controls.id, "A model may have its own threshold for an id, such as pii."),
    });
    fields.instructions.classList.add("wide");
    this.#remove = iconButton("close", "", () => onRemove(this));
    const row = (...children) => element("div", { className: "row" }, ...children);
    this.node = element("fieldset", {}, this.#legend, this.#remove, row(fields.kind, fields.instructions));
    this.node.append(fields.criteria, (this.limits = row(fields.over, fields.threshold)));
    this.node.append(more(fields.yes, fields.no, fields.head, fields.id));
    if (typeof values.over === "string") controls.over.add(new Option("", values.over));
    fill(controls, values);
    controls.kind.addEventListener("input", () => this.#arrange());
    this.#arrange();
  }

  get values() {
    return read(this.controls);
  }

  number(number) {
    this.#legend.textContent = `Question ${number}`;
    this.#remove.ariaLabel = this.#remove.title = `Remove question ${number}`;
    this.controls.id.placeholder = `q${number}`;
  }

  /** The keys of the text, if it is a JSON object. A chosen one stays while the text is edited. */
  offer(keys) {
    this.#keys = keys;
    this.#arrange();
  }

  /** Throws a `Mistake`. `sent` is the question in the API's terms. */
  ask() {
    const { controls, values } = this;
    const { kind, over } = values;
    const instructions = values.instructions.trim();
    if (kind === "noul" && !instructions && !values.yes.trim()) {
      throw new Mistake(controls.instructions, "Write the question.");
    }
    const entries = kind === "noul" ? this.#meanings() : this.#lines(kind);
    const names = entries.map(([name]) => name);
    if (over && !this.#keys.includes(over)) {
      throw new Mistake(controls.over, `The text has no key “${over}” any more.`);
    }
    const sent = {
      type: kind,
      instructions: instructions || undefined,
      criteria: kind === "score" ? names : ordered(entries),
      over: over || undefined,
      threshold: this.#fields.threshold.hidden ? undefined : this.#threshold(),
      head: (kind === "span" && values.head) || undefined,
    };
    const id = values.id.trim() || controls.id.placeholder;
    return { id, names, sent, controls, title: this.#legend.textContent };
  }

  #arrange() {
    const fields = this.#fields;
    const { kind, over } = this.values;
    const { list = "", hint = "" } = KINDS[kind];
    fields.criteria.label.textContent = list;
    fields.criteria.hint.textContent = hint;
    fields.instructions.hint.textContent = kind === "span" ? "Vela 0.3B reads only the labels." : "";
    fields.criteria.hidden = !list;
    fields.yes.hidden = fields.no.hidden = kind !== "noul";
    fields.threshold.hidden = kind !== "set" && kind !== "span";
    fields.head.hidden = kind !== "span";

    const keys = [...new Set([...this.#keys, over])].filter(Boolean);
    const whole = new Option(kind === "span" ? "The answer, or else the first part" : "All of the text", "");
    this.controls.over.replaceChildren(whole, ...keys.map((key) => new Option(key, key)));
    this.controls.over.value = over;
    fields.over.hidden = !keys.length;
    this.limits.hidden = fields.over.hidden && fields.threshold.hidden;
  }

  #meanings() {
    const { yes, no } = this.values;
    return [["true", yes.trim()], ["false", no.trim()]].filter(([, meaning]) => meaning);
  }

  /** A tab separates too, as it does in two columns of a spreadsheet. */
  #lines(kind) {
    const { criteria } = this.controls;
    const { list, fewest, most } = KINDS[kind];
    const seen = new Map();
    const entries = linesOf(criteria).map(({ text, number }) => {
      const split = kind === "score" ? -1 : text.search(/[:：\t]/);
      const name = split < 0 ? text : text.slice(0, split).trim();
      if (!name) throw lineMistake(criteria, number, "has no name before its colon.");
      if (seen.has(name)) throw lineMistake(criteria, number, `repeats “${name}” of line ${seen.get(name)}.`);
      seen.set(name, number);
      return [name, (split >= 0 && text.slice(split + 1).trim()) || null];
    });
    if (entries.length < fewest || entries.length > most) {
      throw new Mistake(criteria, `Give ${fewest} to ${most} ${list.toLowerCase()}, one on each line.`);
    }
    return entries;
  }

  #threshold() {
    const typed = this.values.threshold.trim();
    if (!typed) return undefined;
    const [, digits, percent] = typed.match(/^(\d*[.,]?\d+)\s*(%?)$/) ?? [];
    const number = Number(digits?.replace(",", ".") + (percent ? "e-2" : ""));
    if (number <= 1) return number;
    throw new Mistake(this.controls.threshold, "The threshold must be from 0 to 1, or from 0% to 100%.");
  }
}
