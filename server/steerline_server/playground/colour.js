// Colour each reply's tokens by their projection h·u on one vector, all on one scale.

import { align, mean } from "./align.js";
import { post } from "./api.js";
import { $, element, rounded, signed } from "./dom.js";

const readings = new Map(); // finished reply: its coloured tokens
const brief = (value) => signed(rounded(value));

$("#colour").onchange = $("#read-steered").onchange = recolour;

export function offerColours(vectors) {
  const select = $("#colour");
  const chosen = select.value;
  // With several default layers, a vector has no one projection.
  const ids = vectors.filter((v) => !v.problem && v.default_layers.length === 1).map((v) => v.id);
  select.replaceChildren(new Option("Nothing", ""), ...ids.map((id) => new Option(id)));
  select.value = ids.includes(chosen) ? chosen : "";
  recolour();
}

export async function colour(reply) {
  uncolour(reply);
  const tokens = [];
  readings.set(reply, tokens);
  const id = $("#colour").value;
  if (!id) return;
  const reading = await read(reply, id).catch((error) => error);
  if (readings.get(reply) !== tokens) return; // the reply or the vector has changed meanwhile
  if (reading instanceof Error) {
    $(".projection", reply.node).textContent = `Not coloured: ${reading.message}`;
    return;
  }
  const nodes = reading.map(({ text, value }) => {
    if (Number.isNaN(value)) return text;
    const node = element("span", { textContent: text, title: `h·u = ${brief(value)}` });
    tokens.push({ node, value });
    return node;
  });
  $(".text", reply.node).replaceChildren(...nodes);
  if (tokens.length) {
    const average = mean(tokens.map((token) => token.value));
    $(".projection", reply.node).textContent = `mean projection ${brief(average)}`;
  }
  paint();
}

export function uncolour(reply) {
  $(".text", reply.node).textContent = reply.text;
  $(".projection", reply.node).textContent = "";
  readings.delete(reply);
}

export function recolour() {
  for (const reply of [...readings.keys()]) {
    if (reply.node.isConnected) colour(reply);
    else readings.delete(reply);
  }
  $("#legend").hidden = !$("#colour").value;
  paint();
}

async function read({ request, receipt, text, usage }, id) {
  const applied = receipt.map(({ sha256, alpha }) => ({ vector_id: `sha256:${sha256}`, alpha }));
  const { data } = await post("v1/activations", {
    messages: [[...request.messages, { role: "assistant", content: text }]],
    skip_tokens: usage.prompt_tokens,
    pooling: "none",
    project_onto: [id],
    steering: $("#read-steered").checked ? applied : [],
  });
  return align(text, data[0].tokens, data[0].projections[id]);
}

/** The stream has an offset along most directions, so the scale is centred on the median. */
function paint() {
  const shown = [...readings].filter(([reply]) => reply.node.isConnected);
  const tokens = shown.flatMap(([, coloured]) => coloured);
  const sorted = Float64Array.from(tokens, (token) => token.value).sort();
  const [low, centre, high] = [0.03, 0.5, 0.97].map((q) => sorted[Math.floor(q * sorted.length)]);
  const reach = Math.max(centre - low, high - centre) || 1;
  for (const { node, value } of tokens) {
    node.style.setProperty("--pole", value < centre ? "var(--low)" : "var(--high)");
    node.style.setProperty("--strength", `${100 * Math.min(Math.abs(value - centre) / reach, 1)}%`);
  }
  document.querySelectorAll("#legend span").forEach((tick, index) => {
    tick.textContent = tokens.length ? brief(centre + (index - 1) * reach) : "";
  });
}
