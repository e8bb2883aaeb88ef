"use strict";
const table = document.getElementById("problems");
const headers = [...table.tHead.rows[0].cells];
const collator = new Intl.Collator("en", { numeric: true });

function setOpen(body, open) {
  body.querySelector("button").setAttribute("aria-expanded", open);
  body.rows[1].hidden = !open;
}

function sortBy(header) {
  const numeric = header.classList.contains("number");
  const was = header.getAttribute("aria-sort");
  const ascending = was ? was === "descending" : !numeric;
  const key = (body) => {
    const cell = body.rows[0].cells[header.cellIndex];
    return numeric ? parseFloat(cell.dataset.value) : cell.textContent.trim();
  };
  const keyed = [...table.tBodies].map((body) => [key(body), body]);
  keyed.sort(([a], [b]) => {
    // What is unknown comes last either way.
    if (Number.isNaN(a) || Number.isNaN(b)) return Number.isNaN(a) - Number.isNaN(b);
    return (ascending ? 1 : -1) * (numeric ? a - b : collator.compare(a, b));
  });
  for (const [, body] of keyed) table.append(body);
  for (const other of headers) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", ascending ? "ascending" : "descending");
}

function filterBy(text) {
  const words = text.toLowerCase().split(/\s+/);
  for (const body of table.tBodies) {
    const row = body.rows[0].textContent.toLowerCase();
    body.hidden = !words.every((word) => row.includes(word));
  }
}

for (const header of headers) header.addEventListener("click", () => sortBy(header));
for (const body of table.tBodies) {
  body.rows[0].addEventListener("click", () => setOpen(body, body.rows[1].hidden));
}
const filter = document.getElementById("filter");
filter.addEventListener("input", () => filterBy(filter.value));
for (const point of document.querySelectorAll("[data-row]")) {
  point.addEventListener("click", () => {
    const body = document.getElementById(point.dataset.row);
    filterBy((filter.value = ""));
    setOpen(body, true);
    body.scrollIntoView();
  });
}
