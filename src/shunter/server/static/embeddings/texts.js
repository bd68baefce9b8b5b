// A box of texts, one on each line, as both consoles have.

import { notice, plural } from "../dom.js";
import { Mistake, checkbox, lineMistake, linesOf } from "../forms/fields.js";

const CUT = "Cut what is too long";

export const cutting = () => checkbox(CUT);

/** `most` keeps the answer to what a page can show. The API takes more. */
export function textsOf(control, noun, most) {
  const lines = linesOf(control);
  if (!lines.length) throw new Mistake(control, `Write at least one ${noun}.`);
  if (lines.length > most) {
    throw new Mistake(control, `This page takes up to ${plural(most, noun)}. The API takes more.`);
  }
  return lines;
}

/** The server counts texts from 0, and knows nothing of blank lines. */
export function blameLine({ message, code }, control, lines) {
  const [, index, withQuery, reason] = message.match(/^(?:Input|Document) (\d+)(, with the query)?: (.*)/s) ?? [];
  if (!index) return null;
  const [, window] = (code === "context_length_exceeded" && reason.match(/window of ([\d,]+) tokens/)) || [];
  const words = window
    ? `is longer${withQuery ? ", with the query," : ""} than the model's ${window} tokens. Split it, or tick “${CUT}”.`
    : `was refused. ${reason}.`;
  return lineMistake(control, lines[index].number, words);
}

export function* cuts(headers, noun) {
  const [, count] = headers.get("x-shunter-shortened")?.match(/cut_texts=(\d+)/) ?? [];
  if (count) yield notice(`The model did not read all of ${plural(Number(count), noun)}.`);
}
