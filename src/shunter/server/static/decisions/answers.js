// Shows each kind of answer with its probabilities.

import { element, notice, plural } from "../dom.js";
import { bar, chance, quoted, table } from "../forms/tables.js";
import { KINDS } from "./question.js";
import { searched } from "./state.js";

const COLOURS = 6;

/** `asked` is what `Question.ask` returned. */
export function showAnswer(asked, reply, state) {
  const { type, instructions } = asked.sent;
  const heading = element("h3", {}, quoted(instructions ?? `${asked.title}: ${KINDS[type].words}`));
  return element("article", {}, heading, ...SHOW[type](asked, reply, state));
}

function verdict(words, note) {
  const aside = element("span", { className: "hint" }, note);
  return element("p", { className: "verdict" }, element("b", {}, quoted(words)), " ", aside);
}

const likelihoods = (title, heading, pairs, threshold) =>
  table(
    `${title}: probabilities`,
    [heading, "Probability"],
    pairs.map(([name, share]) => [quoted(name), bar(chance(share), share, threshold)]),
  );

const thresholdOf = (value) => `Threshold ${Number((100 * value).toPrecision(3))}%`;

const SHOW = {
  *noul({ id, title }, { answers }) {
    const yes = answers[id].noul;
    yield verdict(yes > 0.5 ? "Yes" : "No", "");
    yield likelihoods(title, "Answer", [["Yes", yes], ["No", 1 - yes]]);
  },

  *choice({ id, title, names }, { answers }) {
    const { choice, confidence, probabilities } = answers[id];
    yield verdict(choice, `Confidence ${chance(confidence)}`);
    yield likelihoods(title, "Option", names.map((name) => [name, probabilities[name]]));
  },

  *score({ id, title, names }, { answers }) {
    const { score, confidence, probabilities } = answers[id];
    yield verdict(score.toFixed(2), `From 0 to ${names.length - 1}. Confidence ${chance(confidence)}`);
    yield likelihoods(title, "Level", names.map((name, level) => [`${level}: ${name}`, probabilities[level]]));
  },

  *set({ id, title, names }, { sets, thresholds }) {
    const { selected, probabilities } = sets[id];
    yield verdict(selected.join(", ") || "None", thresholdOf(thresholds[id]));
    yield likelihoods(title, "Option", names.map((name) => [name, probabilities[name]]), thresholds[id]);
  },

  *span({ id, title, names, sent }, reply, state) {
    const [spans, threshold, head] = [reply.spans, reply.thresholds, reply.span_heads].map((by) => by?.[id]);
    const { text, name } = searched(state, sent.over);
    const notes = [thresholdOf(threshold), `Likeliest word ${chance(reply.answers[id].noul)}`];
    if (head) notes.push(`Head: ${head}`);
    yield verdict(plural(spans.length, "span") + (name ? ` in ${name}` : ""), notes.join(". "));

    const mark = ({ label }, words) =>
      element("mark", { className: `colour-${names.indexOf(label) % COLOURS}` }, words);
    yield highlighted(text, spans, mark);
    const rows = spans.map((span) => [
      mark(span, quoted(span.label)),
      quoted(span.text),
      `${span.start}–${span.end}`,
      bar(chance(span.probability), span.probability, threshold),
    ]);
    if (rows.length) yield table(`${title}: spans`, ["Label", "Text", "Offsets", "Probability"], rows);
  },
};

function highlighted(text, spans, mark) {
  // Offsets count code points, where a JavaScript string counts UTF-16 units.
  const characters = [...(text ?? "")];
  const slice = (start, end) => characters.slice(start, end).join("");
  if (spans.some((span) => slice(span.start, span.end) !== span.text)) {
    return notice("The server read this text in another way, so the spans are only listed.");
  }
  const paragraph = element("p", { className: "highlighted", dir: "auto" });
  let shown = 0;
  for (const span of spans) {
    const marked = mark(span, span.text);
    marked.dataset.label = span.label;
    paragraph.append(slice(shown, span.start), marked);
    shown = span.end;
  }
  paragraph.append(slice(shown));
  return paragraph;
}
