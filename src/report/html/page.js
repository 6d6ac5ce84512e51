"use strict";
const [search, count, more] = ["search", "count", "more"].map((id) => document.getElementById(id));
const body = document.querySelector("tbody");
const heads = [...document.querySelectorAll("th")];
const page = Number(body.dataset.page);
// Only the rows on show are in the document, so that sorting and typing stay quick.
const rows = [...body.rows].map((element, index) => {
  element.hidden = false;
  const words = [...element.cells[1].children, ...element.cells[2].childNodes, element.lastElementChild];
  return { element, index, text: words.map((node) => node.textContent).join("\n").toLowerCase() };
});
let limit = page;

function show() {
  const wanted = search.value.trim().toLowerCase();
  const found = rows.filter((row) => row.text.includes(wanted));
  body.replaceChildren(...found.slice(0, limit).map((row) => row.element));
  count.textContent = wanted ? `${found.length} of ${rows.length}` : `${rows.length} in all`;
  more.hidden = found.length <= limit;
  more.textContent = `Show more (${found.length - limit} left)`;
}

function sort(head) {
  const sign = head.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of heads) other.removeAttribute("aria-sort");
  head.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const numeric = head.classList.contains("number");
  const compare = numeric ? (a, b) => a - b : new Intl.Collator("en", { numeric: true }).compare;
  for (const row of rows) {
    const cell = row.element.cells[head.cellIndex];
    row.key = numeric ? cell.dataset.sort : cell.textContent;
  }
  // Rows without a figure come last in both directions.
  rows.sort((a, b) => !a.key - !b.key || (a.key && sign * compare(a.key, b.key)) || a.index - b.index);
  show();
}

function find(text) {
  search.value = text;
  limit = page;
  show();
}

for (const head of heads) head.addEventListener("click", () => sort(head));
search.addEventListener("input", () => find(search.value));
more.addEventListener("click", () => {
  limit *= 4;
  show();
});
document.addEventListener("click", (event) => {
  const layer = event.target.closest("a.name, g[data-name]");
  if (!layer) return;
  find(layer.dataset.name ?? layer.textContent);
  document.getElementById("tensors").scrollIntoView();
});
show();
