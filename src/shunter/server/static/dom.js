export const $ = (selector) => document.querySelector(selector);

/** Makes an element. Strings among the children become text, never markup. */
export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const failure = (error) =>
  element("p", { className: "error", role: "alert" }, error.message);
export const notice = (text) => element("p", { className: "notice", role: "status" }, text);
export const count = (number) => Math.round(number).toLocaleString("en");
export const percent = (share) => `${Math.round(100 * share)}%`;
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

/** Adds a view's style sheet, and resolves once it applies. */
export function loadStyles(url) {
  const link = document.head.appendChild(element("link", { rel: "stylesheet", href: url }));
  return new Promise((resolve) => (link.onload = link.onerror = resolve));
}

export const button = (className, text, onclick) =>
  element("button", { type: "button", className, onclick }, text);

/** Makes `nodes` the children. Those already in place are not moved, and so keep the focus. */
export function arrange(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.childNodes]) if (!wanted.has(child)) child.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/** Leaves equal text alone, so that a selection stays and a screen reader does not repeat it. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
