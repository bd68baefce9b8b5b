// Enter and Escape accept or drop what an input method is composing. No handler should see them.

/** Safari ends the composition before it sends the key, which only this code then gives away. */
const COMPOSING = 229;

addEventListener(
  "keydown",
  (event) => (event.isComposing || event.keyCode === COMPOSING) && event.stopImmediatePropagation(),
  { capture: true },
);
