// Line drawings on a grid of 20 by 20.

import { element } from "./dom.js";

const PATHS = {
  add: "M10 4v12M4 10h12",
  check: "M4 10.5l4 4 8-9",
  close: "M5 5l10 10M15 5L5 15",
  copy: "M7 7h10v10H7zM13 7V3H3v10h4",
  delete: "M3 5.5h14M7.5 5.5V3h5v2.5M5 5.5L6 17h8l1-11.5",
  down: "M10 4v12M5 11l5 5 5-5",
  edit: "M3.5 16.5l1-4 9-9 3 3-9 9zM11.5 5.5l3 3",
  export: "M10 3v10M6 9l4 4 4-4M4 17h12",
  image: "M3 4h14v12H3zM3 14l4.5-5 4 4.5 2-2L17 15M13 7.5v.1",
  next: "M8 5l5 5-5 5",
  previous: "M12 5l-5 5 5 5",
  prompt: "M2 10q8-11 16 0q-8 11-16 0zM8 10a2 2 0 1 0 4 0a2 2 0 1 0-4 0",
  regenerate: "M16 11a6 6 0 1 1-1.5-5L17 8M17 3.5V8h-4.5",
  settings:
    "M3 6h8m4 0h2M3 14h2m4 0h8M11 6a2 2 0 1 0 4 0a2 2 0 1 0-4 0M5 14a2 2 0 1 0 4 0a2 2 0 1 0-4 0",
  sidebar: "M3 4h14v12H3zM8 4v12",
};

export function icon(name) {
  const [svg, path] = ["svg", "path"].map((tag) =>
    document.createElementNS("http://www.w3.org/2000/svg", tag),
  );
  svg.setAttribute("viewBox", "0 0 20 20");
  svg.ariaHidden = "true";
  path.setAttribute("d", PATHS[name]);
  svg.append(path);
  return svg;
}

export const iconButton = (name, label, onclick) =>
  element(
    "button",
    { type: "button", className: "quiet icon", ariaLabel: label, title: label, onclick },
    icon(name),
  );
