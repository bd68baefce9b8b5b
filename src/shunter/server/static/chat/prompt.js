// Shows the very text that an answer's model was given, after the template and any shortening.

import { json } from "../api.js";
import { showDialog } from "../dialogs.js";
import { element, failure, plural } from "../dom.js";
import { requestFor } from "./request.js";

/** The server makes equal prompts of equal requests, so the prompt need not be stored. */
export async function showPrompt(conversation, answer, model) {
  const body = element("div", {}, element("progress", { ariaLabel: "Asking the server" }));
  const controller = new AbortController();
  showDialog("What the model read", [body], { className: "prompt" }).then(() => controller.abort());
  try {
    if (model.id !== answer.model) throw new Error(`Only ${answer.model} can tell what it read.`);
    const request = requestFor(conversation.pathTo(answer.parent), answer);
    const rendered = await json("v1/chat/completions/render", request, controller.signal);
    if (rendered.token_ids.length !== answer.promptTokens) {
      throw new Error(
        "The server has changed since this answer, and would make another prompt now.",
      );
    }
    const tokens = rendered.token_ids.slice(-answer.window);
    const { prompt } = await json("detokenize", { model: model.id, tokens }, controller.signal);
    body.replaceChildren(
      element("p", { className: "hint" }, plural(tokens.length, "token")),
      element("pre", { tabIndex: 0 }, prompt),
    );
  } catch (error) {
    body.replaceChildren(failure(error));
  }
}
