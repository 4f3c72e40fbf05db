// The transcript browser. Users' and models' text only ever becomes a text node.
const PAGE = 10;
const byId = (id) => document.getElementById(id);
const make = (tag, properties, ...children) => {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
};

const [texts, rows] = JSON.parse(byId("data").textContent);
const cells = rows.map(([item, facets, labels, problem, turns]) => ({
  item: texts[item],
  fields: { ...JSON.parse(texts[facets]), ...JSON.parse(texts[labels]) },
  problem: texts[problem],
  turns: turns.map((n) => texts[n]), // role, text, role, text, ...
}));

const choices = new Map();
for (const { fields } of cells) {
  for (const [name, value] of Object.entries(fields)) {
    choices.set(name, (choices.get(name) ?? new Set()).add(value));
  }
}
const order = (a, b) => (typeof a === "number" ? a - b : String(a).localeCompare(b));
const selects = [...choices].filter(([, values]) => values.size > 1).map(([name, values]) => {
  const options = [...values].filter((value) => value !== "").sort(order);
  return make("select", { name }, new Option("any", ""), ...options.map((v) => new Option(v, v)));
});
const search = make("input", { type: "search", name: "text or ID" });
byId("filters").append(
  ...[...selects, search].map((input) => make("label", {}, input.name.replaceAll("_", " "), input)),
);

function transcript({ item, fields, problem, turns }) {
  const tags = Object.entries(fields)
    .filter(([name, value]) => value && name !== "scored")
    .map(([name, value]) => (value === true ? name : `${name}: ${value}`));
  const card = make("article", {}, make("strong", {}, item));
  card.append(make("span", { className: "muted" }, ["", ...tags].join(" · ")));
  for (let n = 0; n < turns.length; n += 2) {
    const role = make("span", { className: "muted" }, turns[n]);
    card.append(make("div", {}, role, make("span", { className: "text" }, turns[n + 1])));
  }
  if (problem) card.append(make("p", { className: "bad" }, `Unscored: ${problem}`));
  return card;
}

function show(count) {
  const active = selects.filter((select) => select.value);
  const words = search.value.toLowerCase();
  const found = cells.filter(
    ({ item, fields, turns }) =>
      active.every(({ name, value }) => String(fields[name]) === value) &&
      (!words || [item, ...turns].some((text) => text.toLowerCase().includes(words))),
  );
  byId("count").textContent = `${found.length} of ${cells.length} replies`;
  byId("transcripts").replaceChildren(...found.slice(0, count).map(transcript));
  byId("more").hidden = found.length <= count;
  byId("more").onclick = () => show(count + 5 * PAGE);
}

byId("filters").oninput = () => show(PAGE);
byId("filters").onsubmit = (event) => event.preventDefault();
show(PAGE);
