// What the page shows for a model that embeds or reranks.

import { element } from "../dom.js";

export function mount(container) {
  const reference = element("a", { href: "docs" }, "API reference");
  container.append(element("p", {}, "This model does not chat. The ", reference, " has its routes."));
  return { unmount() {} };
}
