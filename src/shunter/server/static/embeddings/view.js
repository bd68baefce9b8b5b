// The console of an embedder or a reranker.

import { loadStyles } from "../dom.js";
import { mountForm } from "../forms/form.js";
import { embedding } from "./embedding.js";
import { reranking } from "./reranking.js";

await loadStyles(new URL("view.css", import.meta.url));

export function mount(container, model, shell) {
  const task = model.capabilities.includes("reranking") ? reranking() : embedding();
  return mountForm(container, model, shell, task);
}
