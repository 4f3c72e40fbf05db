// Connect to the server, and wire the page's parts together.

import { get } from "./api.js";
import { offerColours, recolour } from "./colour.js";
import { forget, redo, say } from "./conversation.js";
import { $, element } from "./dom.js";
import { climb } from "./ladder.js";
import { isRunning, stopAll } from "./running.js";
import { offerUpload } from "./upload.js";
import { Picker } from "./vectors.js";

const picker = new Picker();
const box = $("#prompt");
let model = null;
let lastPrompt = "";

async function connect() {
  const info = await get("v1/info");
  await refresh();
  model = info.served_name;
  $("#model").textContent = `${model} · ${info.model.depth} layers · ${info.dtype}`;
  $("#send").disabled = false;
  const usable = picker.vectors.filter((vector) => !vector.problem);
  const first = usable.find((vector) => vector.id === "positive") ?? usable[0];
  if (first) picker.pick(first);
}

async function refresh() {
  const { data } = await get("v1/vectors");
  if (data.length && JSON.stringify(data) === JSON.stringify(picker.vectors)) return;
  picker.offer(data);
  offerColours(data);
}

function start() {
  $("#problem").textContent = "";
  connect().catch((error) => {
    const retry = element("button", { textContent: "Try again", className: "quiet", onclick: start });
    $("#problem").replaceChildren(error.message, retry);
  });
}

/** Run `action(prompt, settings)`, if there is a prompt and the page is ready for it. */
function submit(prompt, action) {
  box.focus();
  if (!prompt || !model || !$("#sampling").reportValidity()) return;
  const { system, ...numbers } = Object.fromEntries(new FormData($("#sampling")));
  const sampling = Object.fromEntries(Object.entries(numbers).map(([name, n]) => [name, Number(n)]));
  const opening = system.trim() ? [{ role: "system", content: system }] : [];
  action(prompt, { opening, sampling: { model, ...sampling } });
  lastPrompt = prompt;
  box.value = "";
  $("#scroller").scrollTop = 0; // its end, since it is reversed
}

function send(prompt) {
  if (isRunning()) return;
  submit(prompt, (text, settings) => say(text, picker.steering, settings));
}

picker.addEventListener("change", () => {
  $("#ladder").disabled = !picker.latest;
  $("#ladder").textContent = picker.latest ? `Ladder: ${picker.latest.id}` : "Ladder";
  if ($("#follow").checked) redo(picker.steering);
});

$("#composer").onsubmit = (event) => {
  event.preventDefault();
  send(box.value.trim());
};
$("#ladder").onclick = () => {
  const prompt = box.value.trim() || lastPrompt || $("#welcome button").textContent;
  submit(prompt, (text, settings) => climb(text, picker.latest, picker.steering, settings));
};
$("#stop").onclick = stopAll;
$("#clear").onclick = () => {
  stopAll();
  forget();
  $("#turns").replaceChildren();
  recolour();
  box.focus();
};
box.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $(event.ctrlKey || event.metaKey ? "#ladder" : "#send").click();
};
document.onkeydown = (event) => {
  if (event.key === "Escape" && !$("dialog[open]")) stopAll();
};
for (const example of document.querySelectorAll("#welcome button")) {
  example.onclick = () => send(example.textContent);
}
for (const button of document.querySelectorAll("[data-close]")) {
  button.onclick = () => button.closest("dialog").close();
}
// Vectors pushed or calibrated in a terminal appear on coming back. If the server has gone, the
// next message will say so.
window.onfocus = () => model && refresh().catch(() => {});

offerUpload(async (vector) => {
  await refresh();
  picker.pick(vector);
});
start();
