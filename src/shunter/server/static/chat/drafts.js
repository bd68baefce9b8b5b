// What this tab has typed in a chat and not sent: the next question, and edits of earlier ones.

import { recall, remember } from "../tab.js";

export const draftIn = (chat) => recall(`draft.${chat}`);

export function keepDraft(chat, text) {
  // An older draft would hide the chat's own after a reload.
  if (!remember(`draft.${chat}`, text)) remember(`draft.${chat}`, null);
}

/** An edit is its `text`, and the indices of the question's `images` that are to stay. */
export const editIn = (chat, message) => recall(`edits.${chat}`)?.[message];

/** With no `edit`, it forgets the one there was. */
export const keepEdit = (chat, message, edit) =>
  remember(`edits.${chat}`, { ...recall(`edits.${chat}`), [message]: edit });

export function forgetDrafts(chat) {
  remember(`draft.${chat}`, null);
  remember(`edits.${chat}`, null);
}
