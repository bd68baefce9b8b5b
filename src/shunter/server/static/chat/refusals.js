// The server's refusals, in the page's words.

import { count } from "../dom.js";
import { SAMPLING } from "./sampling.js";

export const isTooLong = (error) => error.code === "context_length_exceeded";

/** The server names the field only where it would help. */
export const couldBeCut = (error) =>
  isTooLong(error) && error.message.includes("context_management");

export function wordsFor(error, window) {
  const { message, param } = error;
  if (isTooLong(error)) {
    return (
      `This does not fit the model's window of ${count(window)} tokens. ` +
      (couldBeCut(error)
        ? "Shorten your message or the system message."
        : "Shorten your message, lower Max tokens or start a new chat.")
    );
  }
  if (error.code === "no_chat_template") {
    return "This model cannot chat, as it has no chat template. Serve it with --chat-template.";
  }
  return Object.hasOwn(SAMPLING, param) ? message.replace(param, SAMPLING[param].label) : message;
}
