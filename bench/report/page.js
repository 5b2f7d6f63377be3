const collator = new Intl.Collator(undefined, {numeric: true});
document.addEventListener("click", event => {
  const link = event.target.closest("a[href^='#']");
  for (let part = link && document.querySelector(link.hash); part; part = part.parentElement) part.open = true;
  const heading = event.target.closest("th");
  if (!heading) return;
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const body = heading.closest("table").tBodies[0];
  const entries = [...body.rows].map(row => {
    const cell = row.cells[heading.cellIndex];
    const key = heading.matches(".n") ? parseFloat(cell.textContent.replaceAll(",", "")) : NaN;
    return {row, text: cell.textContent, key};
  });
  // A missing figure goes last, either way.
  entries.sort((a, b) => (a.text === "-") - (b.text === "-")
    || sign * (isNaN(a.key - b.key) ? collator.compare(a.text, b.text) : a.key - b.key));
  body.replaceChildren();
  for (const entry of entries) body.append(entry.row);
});
