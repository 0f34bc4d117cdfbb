// Opens the launches behind a term, a cell of the layers, a kernel or a slow step. Names are only ever set as text.
let launchData;
const stored = () => (launchData ??= JSON.parse(document.getElementById("launch-data").textContent));

// `wanted` may have terms, a name and a layer, which is null for the launches outside the layers.
function launchesIn(step, wanted) {
  const found = [];
  for (const part of step.parts) {
    const at = wanted.layer === undefined ? part.layers.length : part.layers.indexOf(wanted.layer);
    if (at < 0) continue;
    part.launches.forEach((number, index) => {
      const [fullName, name, terms, from, kernels, bytes, blocks] = stored().pieces[number];
      if ((wanted.terms ?? terms) !== terms || (wanted.name ?? fullName) !== fullName) return;
      const [layers, time] = [`${wanted.layer ?? part.label}`, part.times?.[index][at] ?? "-"];
      found.push({ fullName, name, terms, from, kernels, bytes, time, layers, blocks, layer: wanted.layer });
    });
  }
  return found;
}

function tableOf(headings, rows, sorts) {
  const head = headings.map(([text, isFigure]) =>
    element("th", { scope: "col", className: isFigure ? "figure" : "" }, sorts ? element("button", {}, text) : text));
  const body = rows.map((cells) =>
    element("tr", {}, ...cells.map((cell, at) => element("td", { className: headings[at][1] ? "figure" : "" }, cell))));
  return element("table", { className: "list" }, element("thead", {}, element("tr", {}, ...head)), element("tbody", {}, ...body));
}

function blockOf(number, layer) {
  // Layers that are alike share their text, which has N for their number.
  const named = (text) => (layer == null ? text : text.replace(/(?<=\.)N([-+]\d+)?(?=[.,]|$)/g, (_, on) => layer + Number(on ?? 0)));
  const [kind, content, rows] = stored().pieces[number];
  if (kind === "table") return element("div", { className: "scrolls sum" }, tableOf(content, rows.map((cells) => cells.map(named))));
  if (kind === "lines") return element("p", { className: "quiet" }, content.join(" "));
  return element("dl", {}, ...content.flatMap(([label, value]) => [element("dt", {}, label), element("dd", {}, named(value))]));
}

function showLaunch(dialog, launch, button) {
  all(".listed tbody button", dialog).forEach((other) => other.setAttribute("aria-pressed", other === button));
  const blocks = launch.blocks.map((number) => blockOf(number, launch.layer));
  dialog.querySelector(".launch").replaceChildren(element("h3", {}, launch.name), ...blocks);
}

function listOf(dialog, launches) {
  const columns = [["layers", "layer"], ["name", "launch"], ["terms", "term"], ["from", "launched from"],
    ["kernels", "kernels", true], ["bytes", "bytes", true], ["time", "time", true]]
    .filter(([key]) => launches.some((launch) => launch[key] !== "-" && launch[key] !== ""));
  const rows = launches.map((launch, at) => {
    const button = element("button", { className: "opens name", title: launch.fullName }, launch.name);
    button.addEventListener("click", () => showLaunch(dialog, launch, button));
    return [`${at + 1}`, ...columns.map(([key]) => (key === "name" ? button : launch[key]))];
  });
  return tableOf([["order", false], ...columns.map(([, heading, isFigure]) => [heading, isFigure])], rows, true);
}

// The first of the steps that has any such launch is shown.
function openLaunches(numbers, wanted, subject) {
  const dialog = document.getElementById("launches");
  const step = numbers.map((number) => stored().steps[number]).find((own) => launchesIn(own, wanted).length);
  if (!step) return;
  const launches = launchesIn(step, wanted);
  const isFolded = wanted.layer === undefined && launches.some((launch) => /\D/.test(launch.layers));
  const remarks = [...step.notes, ...(isFolded ? ["Folded layers show one layer, and N stands for its number."] : [])];
  dialog.querySelector("h2").replaceChildren(subject, element("small", {}, step.title));
  dialog.querySelector("input").value = "";
  dialog.querySelector(".listed").replaceChildren(listOf(dialog, launches));
  dialog.querySelector(".remarks").textContent = remarks.join(" ");
  dialog.querySelector(".launch").replaceChildren(element("p", { className: "quiet" }, "Choose a launch for its operands, bytes and call site."));
  dialog.showModal();
  const first = dialog.querySelector(".listed tbody button");
  first.focus();
  if (launches.length === 1 || wanted.name !== undefined) first.click();
}

function opensFromRow(row, open) {
  const cell = row.cells[0];
  cell.replaceChildren(element("button", { className: "opens" }, ...cell.childNodes));
  row.classList.add("opens");
  row.addEventListener("click", open);
}

// A map is one stop for the tab key, and the arrow keys move within it.
function opensFromCells(map, steps) {
  const layers = JSON.parse(map.dataset.layers);
  const open = (cell) => {
    const [terms, layer] = [cell.parentElement.cells[0].textContent, layers[cell.cellIndex - 1]];
    openLaunches(steps, { terms, layer }, `${terms} ${layer === null ? "outside the layers" : `in layer ${layer}`}`);
  };
  let current;
  const moveTo = (cell) => {
    current?.removeAttribute("tabindex");
    current = Object.assign(cell, { tabIndex: 0, role: "button" });
  };
  moveTo(map.querySelector("td[title]"));
  map.addEventListener("click", ({ target }) => {
    if (!target.matches("td[title]")) return;
    moveTo(target);
    target.focus();
    open(target);
  });
  map.addEventListener("keydown", (event) => {
    const move = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
    if (!move && event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    if (!move) return open(current);
    const next = cellBeside(map, current, ...move);
    if (next) moveTo(next);
    current.focus();
  });
}

// In another row it is the nearest cell that has launches, so that every row can be reached.
function cellBeside(map, cell, down, right) {
  const cells = all("td[title]", map.rows[cell.parentElement.rowIndex + down] ?? element("tr"));
  if (right) return cells[cells.indexOf(cell) + right];
  const distance = (other) => Math.abs(other.cellIndex - cell.cellIndex);
  return cells.sort((a, b) => distance(a) - distance(b))[0];
}

function letsOpen(view) {
  const steps = JSON.parse(view.querySelector("[data-steps]").dataset.steps);
  for (const row of all(".bars tr", view)) {
    const terms = row.cells[0].textContent;
    opensFromRow(row, () => openLaunches(steps, { terms }, terms));
  }
  for (const row of all(".kernels tbody tr", view)) {
    const [name, terms] = [row.cells[0].title, row.cells[1].textContent];
    opensFromRow(row, () => openLaunches(steps, { name, terms }, row.cells[0].textContent));
  }
  for (const slowest of all("[data-slowest]", view)) {
    const numbers = JSON.parse(slowest.dataset.slowest);
    all("tbody tr", slowest).forEach((row, at) => opensFromRow(row, () => openLaunches([numbers[at]], {}, "A slow step")));
  }
  all(".map table", view).forEach((map) => opensFromCells(map, steps));
}

whenLoaded(() => {
  const dialog = document.getElementById("launches");
  if (!dialog) return;
  root.classList.add("drills");
  all(".view").forEach(letsOpen);
  dialog.addEventListener("click", ({ target }) => {
    if (!target.matches("button")) target.closest(".listed tbody tr")?.querySelector("button").click();
  });
  dialog.querySelector("input").addEventListener("keydown", (event) => event.key === "Enter" && event.preventDefault());
});
