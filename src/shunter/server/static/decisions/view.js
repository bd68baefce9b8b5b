// The form for a decision model: a text, spans to find in it, and a question about it.

import { call } from "../api.js";
import { $, element, failure, notice, percent } from "../dom.js";

const TRUNCATED = "The text is too long, so the model did not read all of it.";

export function mount(container, model, shell) {
  const field = (label, tag, properties) => element("label", {}, label, element(tag, properties));
  const text = "I am Tom Baker, and I was charged twice. Write to tom@example.com.";
  const labels = "PERSON: the name of a person\nEMAIL: an email address";
  const form = element(
    "form",
    { id: "query" },
    field("Text", "textarea", { name: "text", rows: 6, required: true, value: text }),
    field("Spans to find", "textarea", { name: "labels", rows: 3, value: labels }),
    field("A question", "input", { name: "question", value: "Is this about billing?" }),
    field("Threshold", "input", { name: "threshold", type: "number", min: 0, max: 1, step: "any" }),
    element("button", { className: "primary" }, "Decide"),
  );
  container.append(form, element("div", { id: "verdict", ariaLive: "polite" }));
  $("#query").onsubmit = async (event) => {
    event.preventDefault();
    const fields = event.target.elements;
    const query = { model: model.id, state: fields.text.value, questions: questions(fields) };
    $("#query button").disabled = true;
    try {
      const response = await call("v1/systemone", query);
      const cut = response.headers.has("x-shunter-truncated-state") ? [notice(TRUNCATED)] : [];
      $("#verdict").replaceChildren(...cut, ...verdict(query, await response.json()));
    } catch (error) {
      $("#verdict").replaceChildren(failure(error));
    }
    $("#query button").disabled = false;
    shell.activity();
  };
  return { unmount() {} };
}

function questions({ labels, question, threshold }) {
  const asked = {};
  const criteria = [...labels.value.matchAll(/^ *([^:\s][^:\n]*):?(.*)$/gm)].map(
    ([, label, description]) => [label.trim(), description.trim() || label.trim()],
  );
  if (criteria.length) {
    asked.spans = { type: "span", criteria: Object.fromEntries(criteria) };
    if (threshold.value) asked.spans.threshold = threshold.valueAsNumber;
  }
  if (question.value.trim()) asked.question = { type: "noul", instructions: question.value };
  return asked;
}

function* verdict({ state, questions }, { answers, spans }) {
  if (questions.question) {
    const yes = element("b", {}, `${percent(answers.question.noul)} yes`);
    yield element("p", {}, `${questions.question.instructions} `, yes);
  }
  if (questions.spans) {
    yield element("h2", {}, `Spans found: ${spans.spans.length}`);
    yield element("p", { id: "highlighted" }, ...highlighted(state, spans.spans));
  }
}

function* highlighted(text, spans) {
  // Offsets count code points, where a JavaScript string counts UTF-16 units.
  const characters = [...text];
  const slice = (start, end) => characters.slice(start, end).join("");
  let shown = 0;
  for (const { start, end, label, probability } of spans) {
    const mark = element("mark", {}, slice(Math.max(start, shown), end));
    mark.dataset.label = `${label} ${percent(probability)}`;
    yield* [slice(shown, start), mark];
    shown = Math.max(shown, end);
  }
  yield slice(shown);
}
