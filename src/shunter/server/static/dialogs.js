// A modal question. The browser keeps the focus in it, closes it on Escape and gives the focus back.

import { button, element } from "./dom.js";

/** Resolves to whether `action` was chosen. Without one, the dialog only shows its `contents`. */
export async function showDialog(title, contents, { action, className = "" } = {}) {
  const buttons = element(
    "div",
    { className: "actions" },
    button("", action ? "Cancel" : "Close", () => dialog.close()),
    ...(action ? [element("button", { className: "primary", value: "chosen" }, action)] : []),
  );
  const form = element(
    "form",
    { method: "dialog" },
    element("h2", {}, title),
    ...contents,
    buttons,
  );
  const dialog = document.body.appendChild(
    element("dialog", { ariaLabel: title, className }, form),
  );
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve));
  dialog.remove();
  return dialog.returnValue === "chosen";
}
