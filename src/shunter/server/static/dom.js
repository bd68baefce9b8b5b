export const $ = (selector) => document.querySelector(selector);

/** Makes an element. Strings among the children become text, never markup. */
export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const failure = (error) => element("p", { className: "error", role: "alert" }, error.message);
export const notice = (text) => element("p", { className: "notice", role: "status" }, text);
export const count = (number) => Math.round(number).toLocaleString("en");
export const percent = (share) => `${Math.round(100 * share)}%`;
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

/** Adds a view's style sheet, and resolves once it applies. */
export function loadStyles(url) {
  const link = document.head.appendChild(element("link", { rel: "stylesheet", href: url }));
  return new Promise((resolve) => (link.onload = link.onerror = resolve));
}
