// Search and filters for facts.html. Without it, the page shows everything.

const form = document.getElementById("filters");
const folded = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").replace(/\s+/g, " ").toLowerCase();
const sections = [...document.querySelectorAll("section")].map((node) => ({
  node,
  source: node.dataset.source,
  facts: [...node.querySelectorAll(".fact")].map((fact) => ({ node: fact, text: null })),
}));
const total = sections.reduce((sum, section) => sum + section.facts.length, 0);

function offer(select, values) {
  const distinct = [...new Set(values)].filter(Boolean);
  select.append(...distinct.map((value) => new Option(value)));
  select.hidden = distinct.length < (select.name === "mark" ? 1 : 2);
}

function searchable(fact) {
  const parts = fact.node.querySelectorAll(".statement, mark");
  return (fact.text ??= folded([...parts].map((part) => part.textContent).join(" ")));
}

function filter() {
  const { search, source, kind, mark } = form.elements;
  const words = folded(search.value).split(" ").filter(Boolean);
  const choosy = words.length > 0 || kind.value || mark.value;
  const shownSources = new Set();
  let shown = 0;
  for (const section of sections) {
    const inSource = !source.value || section.source === source.value;
    const matches = (fact) =>
      (!kind.value || fact.node.dataset.kind === kind.value) &&
      (!mark.value || fact.node.dataset.marks.split(",").includes(mark.value)) &&
      words.every((word) => searchable(fact).includes(word));
    const kept = new Set(inSource ? section.facts.filter(matches) : []);
    section.node.hidden = !inSource || Boolean(choosy && kept.size === 0);
    if (section.node.hidden) continue;
    for (const fact of section.facts) fact.node.hidden = !kept.has(fact);
    shownSources.add(section.source);
    shown += kept.size;
  }
  for (const title of document.querySelectorAll("h2")) title.hidden = !shownSources.has(title.textContent);
  form.querySelector("output").value = `${shown.toLocaleString("en")} of ${total.toLocaleString("en")}`;
}

const data = sections.flatMap((section) => section.facts.map((fact) => fact.node.dataset));
offer(form.elements.source, sections.map((section) => section.source));
offer(form.elements.kind, data.map((one) => one.kind));
offer(form.elements.mark, data.flatMap((one) => one.marks.split(",")));
form.oninput = filter;
form.onsubmit = (event) => event.preventDefault();
form.hidden = false;
filter();
