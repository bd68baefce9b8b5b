// Tables of figures.

import { element } from "../dom.js";

/** The first cell of each row is its heading. A wide table scrolls, so a keyboard can reach it. */
export function table(name, headings, rows) {
  const cell = (tag, properties, content) =>
    content instanceof HTMLTableCellElement ? content : element(tag, properties, ...[content].flat());
  const head = element("tr", {}, ...headings.map((each) => cell("th", { scope: "col" }, each)));
  const body = element("tbody", {});
  for (const [first, ...rest] of rows) {
    const cells = rest.map((each) => cell("td", {}, each));
    body.append(element("tr", {}, cell("th", { scope: "row" }, first), ...cells));
  }
  const whole = element("table", {}, element("thead", {}, head), body);
  return element("div", { className: "table", role: "group", ariaLabel: name, tabIndex: 0 }, whole);
}

/** Never 0% or 100% for what is only near them. */
export function chance(share) {
  const words = `${(100 * share).toFixed(1)}%`;
  if (words === "0.0%" && share > 0) return "<0.1%";
  return words === "100.0%" && share < 1 ? ">99.9%" : words;
}

/** A cell with a figure and a bar of its `share`, which has a tick at any `threshold`. */
export function bar(words, share, threshold) {
  const drawn = element("span", { className: "bar" });
  drawn.style.setProperty("--share", `${100 * share}%`);
  if (threshold !== undefined) {
    drawn.classList.add("ticked");
    drawn.style.setProperty("--threshold", `${100 * threshold}%`);
  }
  return element("td", { className: "figure" }, element("div", {}, element("span", {}, words), drawn));
}

/** A user's text, which keeps its own direction. */
export const quoted = (text) => element("bdi", {}, text);
