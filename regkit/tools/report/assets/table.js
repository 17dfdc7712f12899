// The table of runs, which also chooses the runs that the rest of the page shows.

const columns = [
  { name: "run", value: (run) => run.label, cell: nameOf },
  { name: "status", value: (run) => run.status, cell: statusOf },
  { name: "step", value: (run) => run.step },
  ...report.keys.map((name) => ({ name, value: (run) => run.config.get(name) })),
  ...metricNames("summary")
    .filter((name) => !/^(time\/|parameters\/(frozen|trainable)$|lr$|epoch$)/.test(name))
    .map((name) => ({ name, value: (run) => run.summary.get(name) })),
];
let sorting = { column: null, sign: 1 };

function statusOf(run) {
  const status = element("span", {}, run.status);
  status.dataset.status = run.status;
  return status;
}

function compareRuns(one, other) {
  const [a, b] = [one, other].map(sorting.column.value);
  const isBlank = (value) => value == null || value === "NaN";
  if (isBlank(a) || isBlank(b)) return isBlank(a) - isBlank(b); // last in both directions
  const isText = (value) => String(value).trim() === "" || Number.isNaN(Number(value));
  if (isText(a) !== isText(b)) return isText(a) - isText(b);
  return sorting.sign * (isText(a) ? a.localeCompare(b, "en", { numeric: true }) : a - b || 0);
}

function drawRows() {
  const runs = sorting.column ? [...report.runs].sort(compareRuns) : report.runs;
  const cell = (run, column) => {
    const value = column.value(run);
    return element("td", { title: value ?? "" }, column.cell?.(run) ?? showValue(value));
  };
  find("#runs tbody").replaceChildren(...runs.map((run) => element(
    "tr", {}, element("td", {}, chooser([run], run.label)), ...columns.map((c) => cell(run, c)),
  )));
}

function chooser(runs, name) {
  const box = element("input", { type: "checkbox", ariaLabel: `Show ${name}` });
  box.checked = runs.every((run) => run.isShown);
  box.onchange = () => {
    for (const run of runs) run.isShown = box.checked;
    if (runs.length > 1) drawRows();
    drawChosen();
  };
  return box;
}

function heading(column) {
  const button = element("button", {}, column.name);
  const cell = element("th", { scope: "col" }, button);
  button.onclick = () => {
    sorting = { column, sign: sorting.column === column ? -sorting.sign : 1 };
    for (const other of cell.parentNode.children) other.removeAttribute("aria-sort");
    cell.setAttribute("aria-sort", sorting.sign > 0 ? "ascending" : "descending");
    drawRows();
  };
  return cell;
}

function buildTable() {
  const all = element("th", {}, chooser(report.runs, "all runs"));
  const head = element("thead", {}, element("tr", {}, all, ...columns.map(heading)));
  find("#runs table").append(head, element("tbody"));
}

function drawChoice() {
  const [shown, count] = [shownRuns().length, report.runs.length];
  const indeterminate = shown > 0 && shown < count;
  Object.assign(find("#runs thead input"), { checked: shown === count, indeterminate });
  find("#runs .note").textContent =
    shown < count ? `Curves, timing and samples show the ${shown} ticked runs of ${count}.` : "";
}
