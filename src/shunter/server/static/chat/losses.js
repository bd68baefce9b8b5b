// What the model did not read, in words: under each answer, and on the messages themselves.

import { count, plural } from "../dom.js";
import { sentOf } from "./request.js";

const slidPast = ({ slides, promptTokens, window }) => slides && promptTokens > window;

export function* noticesOf(answer) {
  const { losses = {}, promptTokens, window } = answer;
  const { summarized_messages: summarised, dropped_messages: dropped } = losses;
  if (summarised || dropped) {
    const fates = [
      ...(summarised ? [`only a summary of ${plural(summarised, "earlier message")}`] : []),
      ...(dropped ? [`nothing of the first ${plural(dropped, "message")}`] : []),
    ];
    yield `This chat outgrew the window. The model read ${fates.join(", and ")}.`;
  }
  if (losses.cut_messages) {
    yield `${plural(losses.cut_messages, "message")} had to be cut to fit the window.`;
  }
  if (slidPast(answer)) {
    yield `The model read only the last ${count(window)} of your ${count(promptTokens)} tokens.`;
  }
  if (losses.dropped_characters) {
    const characters = plural(losses.dropped_characters, "character");
    yield `The model did not read ${characters} that its vocabulary lacks.`;
  }
  if (losses.omitted_attachments) {
    yield `The model did not see ${plural(losses.omitted_attachments, "earlier image")}.`;
  }
}

/** By id, a mark for each message of a path that its latest answer's model did not read whole. */
export function marksOf(path) {
  const marks = new Map();
  // An answer has `losses` once the server has accepted its request.
  const at = path.findLastIndex((message) => message.losses);
  if (at > 0) markRead(marks, path.slice(0, at), path[at]);
  path.forEach((message, index) => {
    const answer = path[index + 1];
    if (message.role === "user" && answer?.ending && !answer.text) {
      marks.set(message.id, { unread: true, words: "Not answered, so left out of later requests" });
    }
  });
  return marks;
}

function markRead(marks, path, answer) {
  const mark = (messages, words, unread = true) =>
    messages.forEach(({ id }) => marks.set(id, { unread, words }));
  const { losses, lastMessageOnly } = answer;
  const { dropped_messages: dropped = 0, summarized_messages: summarised = 0 } = losses;
  const sent = sentOf(path, answer);
  if (lastMessageOnly) mark(path.slice(0, -1), "Not read for the latest answer");
  if (losses.omitted_attachments) {
    const illustrated = sent.slice(0, -1).filter(({ images }) => images?.length);
    const all = illustrated.flatMap(({ images }) => images).length === losses.omitted_attachments;
    if (all) mark(illustrated, "The model did not see the images", false);
  }
  // The oldest messages are the ones dropped, and those after them are summarised.
  mark(sent.slice(0, dropped), "Dropped: the model no longer reads this");
  mark(sent.slice(dropped, dropped + summarised), "Summarised: the model reads only an excerpt");

  // The server cuts only the system message and the newest question, and tells only how many.
  const question = path.slice(-1);
  if (losses.cut_messages === 1 && answer.settings.system?.trim()) {
    mark(question, "Cut: the model read only part of this, or of the system message", false);
  } else if (losses.cut_messages) {
    mark(question, "Cut: the model read only part of this", false);
  } else if (slidPast(answer)) {
    mark(question, "Cut: the model read only the end of this", false);
  } else if (lastMessageOnly && losses.dropped_characters) {
    mark(question, `Read without ${plural(losses.dropped_characters, "character")}`, false);
  }
}
