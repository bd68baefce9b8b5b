// Steps between the edits of a question, or between the answers to one.

import { element, setText } from "../dom.js";
import { iconButton } from "../icons.js";

export class Versions {
  #place = element("span", {});
  #neighbours = {};

  /** `onChoose` takes the message, and the direction that led to it. */
  constructor(onChoose) {
    const step = (direction, label) =>
      iconButton(direction, label, () => {
        if (this.#neighbours[direction]) onChoose(this.#neighbours[direction], direction);
      });
    this.previous = step("previous", "Previous version");
    this.next = step("next", "Next version");
    this.node = element("span", { className: "versions" }, this.previous, this.#place, this.next);
  }

  show(message, siblings, busy) {
    const index = siblings.indexOf(message);
    this.node.hidden = siblings.length < 2;
    if (this.node.hidden) return;
    this.#neighbours = busy ? {} : { previous: siblings[index - 1], next: siblings[index + 1] };
    setText(this.#place, `${index + 1} of ${siblings.length}`);
    // A button that is `disabled` would lose the focus at either end.
    this.previous.ariaDisabled = String(!this.#neighbours.previous);
    this.next.ariaDisabled = String(!this.#neighbours.next);
  }
}
