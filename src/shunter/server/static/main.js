// Shows the parts of the page that suit the model.

import { json } from "./api.js";
import { startChat } from "./chat.js";
import { startDecisions } from "./decisions.js";
import { $ } from "./dom.js";
import { watchEngine } from "./instruments.js";

try {
  const [model] = (await json("v1/models")).data;
  document.title = `${model.id} · Shunter`;
  $("#model").textContent = model.id;
  const lookNow = watchEngine(model);
  if (model.capabilities.includes("decisions")) startDecisions(model, lookNow);
  else if (model.capabilities.includes("text")) startChat(model, lookNow);
  else $("#no-form").hidden = false;
} catch (error) {
  Object.assign($("#trouble"), { textContent: error.message, hidden: false });
}
