// Sorts and filters tables.
const UNITS = { k: 1e3, M: 1e6, G: 1e9, T: 1e12, P: 1e15, m: 1e-3, "\u00b5": 1e-6 };

// A cell with no exact value is sorted by what it shows, such as "~1.2 MB", "35 ms" or "1,024".
function valueOf(cell) {
  if (cell.dataset.order !== undefined) return Number(cell.dataset.order);
  const found = cell.textContent.replaceAll(",", "").match(/^[~*!<+]*(-?[\d.]+(?:e[-+]\d+)?) ?(.?)/);
  return found ? found[1] * (UNITS[found[2]] ?? 1) : undefined;
}

function sortBy(heading, body) {
  const isFigure = heading.classList.contains("figure");
  const first = isFigure ? "descending" : "ascending";
  const order = heading.getAttribute("aria-sort") !== first ? first : isFigure ? "ascending" : "descending";
  all("th", heading.parentElement).forEach((other) => other.removeAttribute("aria-sort"));
  heading.setAttribute("aria-sort", order);
  const sign = order === "ascending" ? 1 : -1;
  const compare = (a, b) => {
    if (!isFigure) return sign * a.textContent.localeCompare(b.textContent, "en", { numeric: true });
    const [x, y] = [valueOf(a), valueOf(b)];
    // What is unknown comes last either way.
    return x === undefined || y === undefined ? (x === undefined) - (y === undefined) : sign * (x - y);
  };
  body.append(...[...body.rows].sort((a, b) => compare(a.cells[heading.cellIndex], b.cells[heading.cellIndex])));
}

function filter(body, wanted) {
  for (const row of body.rows) {
    const labels = all("th, td:not(.figure)", row).map((cell) => `${cell.title} ${cell.textContent}`);
    row.hidden = !labels.join(" ").toLowerCase().includes(wanted.toLowerCase());
  }
}

document.addEventListener("click", ({ target }) => {
  const heading = target.closest("thead th");
  if (heading?.querySelector("button")) sortBy(heading, heading.closest("table").tBodies[0]);
});
document.addEventListener("input", ({ target }) => {
  if (target.type !== "search") return;
  all("table:has(thead button) tbody", target.closest("details, section, dialog")).forEach((body) => filter(body, target.value));
});
