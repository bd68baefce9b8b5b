// Shows the parts of the page that suit the model.

import { json } from "./api.js";
import { startChat } from "./chat.js";
import { $ } from "./dom.js";
import { watchEngine } from "./instruments.js";

try {
  const [model] = (await json("v1/models")).data;
  document.title = `${model.id} · Shunter`;
  $("#model").textContent = model.id;
  const lookNow = watchEngine(model);
  if (model.capabilities.includes("text")) startChat(model, lookNow);
  else {
    const task = model.capabilities.includes("decisions") ? "decisions" : "embeddings";
    const { mount } = await import(`./${task}/view.js`);
    $("#view").hidden = false;
    mount($("#view"), model, { activity: lookNow });
  }
} catch (error) {
  Object.assign($("#trouble"), { textContent: error.message, hidden: false });
}
