// A query and documents in, and their ranking out.

import { element } from "../dom.js";
import { Mistake, checkbox, field, fill, input, more, read, textarea } from "../forms/fields.js";
import { draftOf } from "../forms/form.js";
import { bar, quoted, table } from "../forms/tables.js";
import { blameLine, cuts, cutting, textsOf } from "./texts.js";

const NAME = "reranking";
const MOST_DOCUMENTS = 1000;
const EXAMPLE = {
  query: "What is the capital of France?",
  documents: [
    "Rome is the capital of Italy.",
    "Paris is the capital and largest city of France.",
    "France borders Spain and Belgium.",
  ].join("\n"),
};

export function reranking() {
  const [truncate, truncateBox] = cutting();
  const [logits, logitsBox] = checkbox("Show logits");
  const controls = {
    query: input({ dir: "auto" }),
    documents: textarea(6),
    truncate,
    instruction: input({ dir: "auto" }),
    logits,
  };
  fill(controls, draftOf(NAME) ?? EXAMPLE);
  return {
    name: NAME,
    title: "Reranking",
    verb: "Rank",
    path: "v1/rerank",
    fields: [
      field("Query", controls.query),
      field("Documents", controls.documents, "One on each line."),
      truncateBox,
      more(field("Instruction", controls.instruction, "What relevance means, for a model that takes one."), logitsBox),
    ],
    draft: () => read(controls),
    prepare: () => prepare(controls),
  };
}

function prepare(controls) {
  const { query, truncate, instruction, logits } = read(controls);
  if (!query.trim()) throw new Mistake(controls.query, "Write the query.");
  const lines = textsOf(controls.documents, "document", MOST_DOCUMENTS);
  return {
    body: {
      query: query.trim(),
      documents: lines.map(({ text }) => text),
      instruction: instruction.trim() || null,
      truncate,
      raw_scores: logits,
      return_documents: false,
    },
    *show({ results }, headers) {
      yield* cuts(headers, "document");
      const rows = results.map(({ index, relevance_score: score }, rank) => [
        `${rank + 1}`,
        quoted(lines[index].text),
        `${lines[index].number}`,
        bar(score.toPrecision(4), logits ? 1 / (1 + Math.exp(-score)) : score),
      ]);
      const ranking = table("Ranking", ["Rank", "Document", "Line", logits ? "Logit" : "Score"], rows);
      yield element("article", { className: "ranking" }, element("h3", {}, quoted(query)), ranking);
    },
    blame(failure) {
      if (failure.param === "instruction") return new Mistake(controls.instruction, "This model takes no instruction.");
      const line = blameLine(failure, controls.documents, lines);
      return line ?? (failure.param === "query" && new Mistake(controls.query, `${failure.message}.`));
    },
  };
}
