// Texts in, and their similarities and vectors out.

import { copyButton } from "../chat/clipboard.js";
import { element } from "../dom.js";
import { Mistake, field, fill, input, more, read, select, textarea } from "../forms/fields.js";
import { draftOf } from "../forms/form.js";
import { quoted, table } from "../forms/tables.js";
import { blameLine, cuts, cutting, textsOf } from "./texts.js";

const NAME = "embeddings";
const MOST_TEXTS = 64;
const PREVIEW = 3;
const EXAMPLE = {
  texts: [
    "The cat sat on the mat.",
    "A kitten is resting on a rug.",
    "The train leaves at noon.",
    "Our departure is at twelve o'clock.",
  ].join("\n"),
};

export function embedding() {
  const [truncate, truncateBox] = cutting();
  const controls = {
    texts: textarea(6),
    truncate,
    dimensions: input({ inputMode: "numeric", placeholder: "All" }),
    role: select([["", "The model's default"], ["query", "Queries"], ["document", "Documents"]]),
  };
  fill(controls, draftOf(NAME) ?? EXAMPLE);
  return {
    name: NAME,
    title: "Embeddings",
    verb: "Embed",
    path: "v1/embeddings",
    fields: [
      field("Texts", controls.texts, "One on each line."),
      truncateBox,
      more(
        field("Dimensions", controls.dimensions, "For a model that was trained to be shortened."),
        field("Embed as", controls.role, "For a model that has a prompt for each."),
      ),
    ],
    draft: () => read(controls),
    prepare: () => prepare(controls),
  };
}

function prepare(controls) {
  const lines = textsOf(controls.texts, "text", MOST_TEXTS);
  const { truncate, dimensions, role } = read(controls);
  if (!/^\s*([1-9]\d{0,5})?\s*$/.test(dimensions)) {
    throw new Mistake(controls.dimensions, "Give a whole number above 0, or nothing for all.");
  }
  const texts = lines.map(({ text }) => text);
  return {
    body: { input: texts, truncate, dimensions: Number(dimensions) || null, input_type: role || null },
    *show({ data }, headers) {
      const vectors = data.map((each) => each.embedding);
      yield* cuts(headers, "text");
      if (vectors.length > 1) yield similarities(texts, vectors);
      yield listed(texts, vectors);
    },
    blame(failure) {
      if (failure.param === "dimensions") return new Mistake(controls.dimensions, `${failure.message}.`);
      if (failure.param !== "input_type") return blameLine(failure, controls.texts, lines);
      return new Mistake(controls.role, "This model has no prompts for queries or documents.");
    },
  };
}

const dot = (a, b) => a.reduce((sum, value, index) => sum + value * b[index], 0);

function numbered(text, index) {
  const words = element("span", { className: "clipped", title: text }, `${index + 1}. `, quoted(text));
  return element("th", { scope: "row" }, words);
}

function similarities(texts, vectors) {
  const lengths = vectors.map((vector) => Math.sqrt(dot(vector, vector)));
  const rows = vectors.map((one, row) => [
    numbered(texts[row], row),
    ...vectors.map((other, column) => {
      const cosine = dot(one, other) / (lengths[row] * lengths[column]);
      const cell = element("td", {}, Number.isNaN(cosine) ? "none" : cosine.toFixed(2).replace("-0.00", "0.00"));
      cell.style.setProperty("--share", `${45 * Math.max(cosine || 0, 0)}%`);
      return cell;
    }),
  ]);
  const headings = ["Text", ...texts.map((_, index) => `${index + 1}`)];
  const heading = element("h3", {}, "Cosine similarity");
  return element("article", { className: "matrix" }, heading, table("Similarities", headings, rows));
}

function listed(texts, vectors) {
  const rows = vectors.map((vector, index) => {
    const first = vector.slice(0, PREVIEW).map((value) => value.toFixed(4));
    return [
      numbered(texts[index], index),
      element("code", {}, [...first, ...(vector.length > PREVIEW ? ["…"] : [])].join(", ")),
      copyButton(`Copy vector ${index + 1}`, () => JSON.stringify(vector)),
    ];
  });
  const heading = element("h3", {}, `Vectors of ${vectors[0].length.toLocaleString("en")} dimensions`);
  const top = element("header", {}, heading, copyButton("Copy all vectors", () => JSON.stringify(vectors)));
  return element("article", { className: "vectors" }, top, table("Vectors", ["Text", "Values", "Copy"], rows));
}
