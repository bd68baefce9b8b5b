// The controls of the forms for decisions, embeddings and reranking.

import { element } from "../dom.js";

let serial = 0;

/** What was typed cannot be sent. `field` is the control to change. */
export class Mistake extends Error {
  constructor(field, message) {
    super(message);
    this.field = field;
  }
}

/** A control under its label, above any hint. `label` and `hint` are there to be reworded. */
export function field(words, control, advice = "") {
  control.id = `field-${++serial}`;
  const label = element("label", { htmlFor: control.id }, words);
  const hint = element("p", { className: "hint", id: `${control.id}-hint` }, advice);
  control.setAttribute("aria-describedby", hint.id);
  const box = element("div", { className: "field" }, label, control, hint);
  return Object.assign(box, { label, hint });
}

export const textarea = (rows) => element("textarea", { rows, dir: "auto" });
export const input = (properties) => element("input", { autocomplete: "off", ...properties });

/** `options` are pairs of a value and its words. */
export const select = (options) =>
  element("select", {}, ...options.map(([value, words]) => new Option(words, value)));

export function checkbox(words) {
  const control = input({ type: "checkbox" });
  return [control, element("label", { className: "check" }, control, words)];
}

export const more = (...fields) =>
  element("details", {}, element("summary", {}, "More options"), element("div", { className: "row" }, ...fields));

/** The lines that are not blank, each with its number in the box. */
export const linesOf = (control) =>
  control.value
    .split("\n")
    .map((text, index) => ({ text: text.trim(), number: index + 1 }))
    .filter(({ text }) => text);

export function selectLine(control, number) {
  const lines = control.value.split("\n").slice(0, number);
  const end = lines.join("\n").length;
  control.setSelectionRange(end - lines.at(-1).length, end);
}

export function lineMistake(control, number, words) {
  selectLine(control, number);
  return new Mistake(control, `Line ${number} ${words}`);
}

const valueOf = (control) => (control.type === "checkbox" ? "checked" : "value");

/** The values of some controls, by the same names. */
export const read = (controls) =>
  Object.fromEntries(Object.entries(controls).map(([name, each]) => [name, each[valueOf(each)]]));

/** A value of the wrong type, or one that a `select` does not offer, is left out. */
export function fill(controls, values) {
  for (const [name, control] of Object.entries(controls)) {
    const value = values?.[name];
    const offered = !control.options || [...control.options].some((each) => each.value === value);
    if (offered && typeof value === typeof control[valueOf(control)]) control[valueOf(control)] = value;
  }
}
