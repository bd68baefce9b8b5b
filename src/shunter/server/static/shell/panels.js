// The columns on either side of the view. Where they do not fit, they are drawers that cover it.

import { $ } from "../dom.js";
import { icon } from "../icons.js";
import { recall, remember } from "../tab.js";

/** The style sheet decides, by the window's width and the size of its text. */
const isNarrow = () => getComputedStyle($("#panel")).position === "absolute";

let drawer = null;
let onLayout = () => {};

class Panel {
  available = true;

  constructor(name, drawing) {
    this.name = name;
    this.node = $(`#${name}`);
    this.toggle = $(`#show-${name}`);
    this.docked = recall(name) ?? true;
    this.toggle.append(icon(drawing));
    this.toggle.onclick = () => this.show(!this.open);
    this.node.addEventListener("reveal", () => this.show(true));
  }

  get open() {
    return this.available && (isNarrow() ? drawer === this : this.docked);
  }

  show(open) {
    if (isNarrow()) drawer = open ? this : null;
    else remember(this.name, (this.docked = open));
    layOut();
  }
}

const left = new Panel("sidebar", "sidebar");
const right = new Panel("panel", "settings");
left.available = false;

export const sidebar = {
  fill(...nodes) {
    left.node.replaceChildren(...nodes);
    left.available = nodes.length > 0;
    layOut();
  },
  /** Uncovers the view, if the sidebar is a drawer. */
  dismiss: () => isNarrow() && left.show(false),
};

function layOut() {
  for (const panel of [left, right]) {
    panel.node.hidden = !panel.open;
    panel.toggle.hidden = !panel.available;
    panel.toggle.ariaExpanded = String(panel.open);
  }
  $("#view").inert = isNarrow() && (left.open || right.open);
  onLayout();
}

function closeDrawer() {
  const { toggle } = drawer;
  drawer.show(false);
  toggle.focus();
}

export function startPanels(onChange) {
  onLayout = onChange;
  layOut();
  new ResizeObserver(() => {
    if (!isNarrow()) drawer = null;
    layOut();
  }).observe($("header"));
  $("main").addEventListener("click", () => drawer && $("#view").inert && closeDrawer(), true);
  document.addEventListener("keydown", (event) => {
    if (event.key !== "Escape" || !drawer || $("dialog[open]")) return;
    event.preventDefault();
    closeDrawer();
  });
}
