// The form for a decision model: a text, and any number of questions about it.

import { element, loadStyles, notice } from "../dom.js";
import { Mistake, field, fill, textarea } from "../forms/fields.js";
import { draftOf, mountForm } from "../forms/form.js";
import { showAnswer } from "./answers.js";
import { Question, ordered } from "./question.js";
import { readState } from "./state.js";

await loadStyles(new URL("view.css", import.meta.url));

const NAME = "decisions";
const EXAMPLE = {
  text: "I am Tom Baker, and I was charged twice. Please write to tom@example.com today.",
  questions: [
    { kind: "noul", instructions: "Is this about billing?" },
    { kind: "span", criteria: "PERSON: the name of a person\nEMAIL_ADDRESS: an email address" },
  ],
};

export function mount(container, model, shell) {
  const text = textarea(5);
  const textField = field("Text", text);
  const list = element("div", { className: "questions" });
  const adder = element("button", { type: "button", className: "add" }, "Add a question");
  const questions = [];

  function add(values) {
    const question = new Question(values ?? {}, remove);
    questions.push(question);
    list.append(question.node);
    return question;
  }

  function remove(question) {
    const index = questions.indexOf(question);
    questions.splice(index, 1);
    question.node.remove();
    rearranged((questions[index] ?? questions.at(-1))?.controls.kind ?? adder);
  }

  function rearranged(focused) {
    refresh();
    focused.focus();
    list.dispatchEvent(new Event("change", { bubbles: true }));
  }

  function refresh() {
    const state = readState(text.value);
    textField.hint.textContent = howItIsRead(text.value, state);
    for (const [index, question] of questions.entries()) {
      question.number(index + 1);
      question.offer([...state.fields.keys()]);
    }
  }

  function prepare() {
    if (!text.value.trim()) throw new Mistake(text, "Write the text to ask about.");
    if (!questions.length) throw new Mistake(undefined, "Add a question.");
    const state = readState(text.value);
    const asked = questions.map((question) => question.ask());
    for (const each of asked) {
      const first = asked.find(({ id }) => id === each.id);
      if (first !== each) throw new Mistake(each.controls.id, `${first.title} has the id ${each.id} already.`);
    }
    // A byte order mark that was pasted before a JSON object would make it plain text.
    const whole = state.fields.size ? text.value.trim() : text.value;
    return {
      body: { state: whole, questions: ordered(asked.map(({ id, sent }) => [id, sent])) },
      *show(reply, headers) {
        const cut = headers.get("x-shunter-truncated-state");
        if (cut) yield notice(unread(cut.split(","), state));
        yield* asked.map((each) => showAnswer(each, reply, state));
      },
      blame: (failure) => blame(failure, text, asked, state),
    };
  }

  const saved = draftOf(NAME) ?? EXAMPLE;
  fill({ text }, saved);
  if (Array.isArray(saved.questions)) saved.questions.forEach(add);
  refresh();
  text.addEventListener("input", refresh);
  adder.onclick = () => rearranged(add().controls.kind);
  return mountForm(container, model, shell, {
    name: NAME,
    title: "Decisions",
    verb: "Decide",
    path: "v1/systemone",
    fields: [textField, list, adder],
    draft: () => ({ text: text.value, questions: questions.map((question) => question.values) }),
    prepare,
  });
}

function howItIsRead(text, { fields, parts }) {
  if (fields.size) {
    const sorted = [...parts].map(([part, { keys }]) => `${part} (${keys.join(", ")})`);
    return `A JSON object, read in these parts: ${sorted.join("; ")}.`;
  }
  if (parts.size && text.trimStart().startsWith("{")) return "This is not valid JSON, so it is read as plain text.";
  return "Plain text, or a JSON object with keys such as request, context and answer.";
}

function unread(cut, { fields }) {
  const which = fields.size ? `the end of these parts: ${cut.join(", ")}` : "its end";
  return `The text is too long, so the model did not read ${which}.`;
}

/** The server speaks of a state and its parts, and the form of a text. */
function blame({ body, message }, text, asked, { fields }) {
  const [, place, id, key] = body?.detail?.[0]?.loc ?? [];
  if (!place || place === "model") return null;
  const whole = message.replace("the user part of ", "").replace(" and any other parts", "");
  const words = (fields.size ? message : whole)
    .replace(/^state must be a non-empty .*/, "the JSON object has no keys")
    .replace(/^state\b|\bthe state\b/g, "the text");
  const sentence = `${words[0].toUpperCase()}${words.slice(1)}.`;
  if (place === "state") return new Mistake(text, sentence);
  const { controls } = asked.find((each) => each.id === id) ?? {};
  if (!controls) return new Mistake(undefined, sentence);
  if (key === "head") return new Mistake(controls.head, "This model has no such head. Choose Automatic.");
  if (!key) return new Mistake(controls.id, "An option of another question is answered under this id.");
  return new Mistake(controls[key], sentence);
}
