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
  (model.capabilities.includes("decisions") ? startDecisions : startChat)(model, lookNow);
} catch (error) {
  Object.assign($("#trouble"), { textContent: error.message, hidden: false });
}
