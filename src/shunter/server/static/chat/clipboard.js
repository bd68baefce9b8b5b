import { element } from "../dom.js";
import { icon, iconButton } from "../icons.js";

const CONFIRMATION_MS = 1500;

/** `text` is a function, since what there is to copy may still be growing. */
export function copyButton(label, text) {
  const button = iconButton("copy", label, async () => {
    show(...((await copy(text(), button)) ? ["check", "Copied"] : ["close", "Could not copy"]));
    setTimeout(() => show("copy", label), CONFIRMATION_MS);
  });
  function show(drawing, words) {
    button.replaceChildren(icon(drawing));
    button.ariaLabel = button.title = words;
  }
  return button;
}

async function copy(text, button) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // There is no such clipboard over plain HTTP to another machine, nor in most frames.
    const field = element("textarea", { className: "unseen", value: text, readOnly: true });
    // Chromium copies the text as it is laid out, and would drop the indentation.
    field.style.whiteSpace = "pre";
    button.after(field);
    field.select();
    const copied = document.execCommand("copy");
    field.remove();
    button.focus();
    return copied;
  }
}
