// Shows a failure in a form's own words, at the field that caused it.

import { element } from "./dom.js";

let serial = 0;

/**
 * `error` has a `message` and perhaps a `param`. The field is `field`, or else the form's control
 * whose `name` is that `param`. It is marked and focused until it is edited, and its label replaces
 * the API's name in the message. With no field, the message goes at the end of `place`.
 */
export function showFailure(form, error, { field, place = form } = {}) {
  clearFailures(form, place);
  field ??= error.param ? form.elements.namedItem(error.param) : null;
  const words = field && error.param ? reworded(error, labelOf(field)) : error.message;
  const note = element("p", {
    className: "error failure",
    role: "alert",
    id: `failure-${++serial}`,
  });
  note.append(words);
  if (!field) return place.appendChild(note);

  (field.closest("label") ?? field).after(note);
  field.ariaInvalid = "true";
  field.setAttribute("aria-errormessage", note.id);
  field.addEventListener("input", () => clearFailures(form), { once: true });
  for (let box = field; (box = box.parentElement?.closest("details"));) box.open = true;
  // Whatever hides the field, such as a closed drawer, may open on this.
  field.dispatchEvent(new Event("reveal", { bubbles: true }));
  field.focus();
  return note;
}

export function clearFailures(...places) {
  for (const place of places) {
    for (const note of place.querySelectorAll(".failure")) note.remove();
    for (const field of place.querySelectorAll("[aria-invalid]")) {
      field.ariaInvalid = null;
      field.removeAttribute("aria-errormessage");
    }
  }
}

const labelOf = (field) =>
  field.dataset.label ?? field.ariaLabel ?? field.labels[0]?.firstChild.textContent.trim();

function reworded({ message, param }, label) {
  if (!label) return message;
  return message.includes(param) ? message.replace(param, () => label) : `${label}: ${message}`;
}
