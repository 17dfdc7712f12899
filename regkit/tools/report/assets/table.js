// The table of runs and settings, which also chooses what the rest of the page shows.

const NONE_TICKED = "No run is ticked. Tick one in the table.";

const metricColumn = (name) => ({
  name: withUnit(name), value: (item) => item.summary.get(name), cell: (item) => showResult(item, name),
});
const tableMetrics = metricNames("summary")
  .filter((name) => !/^(time\/|parameters\/(frozen|trainable)$|lr$|epoch$)/.test(name));
// The result comes before the config, of which there can be more than fits a screen.
const ofStudies = tableMetrics.filter((name) => report.tables.some(({ metrics }) => metrics.includes(name)));
const results = [...new Set([...rankingMetrics, ...ofStudies])];
const leading = results.length ? results : tableMetrics.filter((name) => name.startsWith("val/")).slice(0, 1);
const keyColumns = report.keys.map(
  (name) => ({ name, value: (item) => shared(item, (run) => run.config.get(name)) }),
);
// Such as the seed, which a setting's row leaves blank.
const isOfMembers = (column) => topItems.every((item) => column.value(item) === undefined);
const columns = [
  { name: settings.length ? "setting" : "run", value: (item) => item.label, cell: nameCell },
  { name: "status", value: statusText, cell: statusCell },
  ...leading.map(metricColumn),
  { name: "step", value: (item) => shared(item, (run) => run.step) },
  ...keyColumns.filter((column) => !isOfMembers(column)),
  ...tableMetrics.filter((name) => !leading.includes(name)).map(metricColumn),
  ...keyColumns.filter(isOfMembers),
];
let sorting = { column: null, sign: 1 };

// A setting has the value on which its runs agree.
function shared(item, of) {
  const values = new Set(runsOf(item).map(of));
  return values.size === 1 ? [...values][0] : undefined;
}

function statusText(item) {
  if (item.members) return count(item.members.length, "run");
  return item.status === "finished" && wentNotFinite(item) ? "not finite" : item.status;
}

function setOpen(setting, isOpen) {
  setting.isOpen = isOpen;
  setting.row.querySelector("button").setAttribute("aria-expanded", isOpen);
  for (const run of setting.members) run.row.hidden = !isOpen;
}

function statusCell(item) {
  if (item.members) {
    const button = element("button", { className: item.is_complete ? "" : "bad" }, statusText(item));
    button.setAttribute("aria-expanded", false);
    button.onclick = () => setOpen(item, !item.isOpen);
    return button;
  }
  const status = element("span", {}, item.status);
  status.dataset.status = item.status;
  if (wentNotFinite(item)) {
    status.className = "bad";
    status.append(`, not finite at step ${showValue(item.not_finite_at)}`);
  }
  return status;
}

// What happened to a run on its way, in words.
function eventsOf(run) {
  const steps = run.restarts.map(({ step }) => showValue(step));
  const listed = steps.length > 4 ? [...steps.slice(0, 3), "…", steps.at(-1)] : steps;
  return [
    run.parent && `forked from ${run.parent.run} at step ${showValue(run.parent.step)}`,
    steps.length && `resumed from step${steps.length > 1 ? "s" : ""} ${listed.join("; ")}`,
    run.tested_step != null && `val and test results are of step ${showValue(run.tested_step)}`,
  ].filter(Boolean);
}

function nameCell(item) {
  const notes = (item.notes ?? eventsOf(item)).map(note);
  if (item.is_complete === false) for (const each of notes) each.classList.add("bad");
  return element("div", { className: "name" }, nameOf(item), ...notes);
}

function compareItems(one, other) {
  const [a, b] = [one, other].map(sorting.column.value);
  const isBlank = (value) => value == null || value === "NaN";
  if (isBlank(a) || isBlank(b)) return isBlank(a) - isBlank(b); // last in both directions
  const isText = (value) => String(value).trim() === "" || Number.isNaN(Number(value));
  if (isText(a) !== isText(b)) return isText(a) - isText(b);
  return sorting.sign * (isText(a) ? a.localeCompare(b, "en", { numeric: true }) : a - b || 0);
}

function buildRow(item) {
  const cells = columns.map((column) => {
    const value = column.value(item);
    return element("td", { title: value ?? "" }, column.cell?.(item) ?? showValue(value));
  });
  item.box = chooser([item], item.label);
  item.row = element("tr", {}, element("td", {}, item.box), ...cells);
  if (item.setting) Object.assign(item.row, { className: "member", hidden: true });
}

function orderRows(first = []) {
  const sorted = (some) => (sorting.column ? [...some].sort(compareItems) : some);
  const all = [...new Set([...first, ...sorted(topItems)])].flatMap((item) => [item, ...sorted(item.members ?? [])]);
  find("#runs tbody").replaceChildren(...all.map((item) => item.row));
}

// Ticks these runs alone, and moves them to the top of the table.
function showOnly(runs) {
  setShown(items, false);
  setShown(runs, true);
  for (const { setting } of runs) if (setting) setOpen(setting, true);
  orderRows(runs.map((run) => run.setting ?? run));
  find("#runs .scrolls").scrollTop = 0;
  find("#runs").scrollIntoView({ block: "nearest" });
  drawChosen();
}

function chooser(some, name) {
  const box = element("input", { type: "checkbox", ariaLabel: `Show ${name}` });
  box.onchange = () => {
    setShown(some === topItems && !box.checked ? items : some, box.checked);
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
    orderRows();
  };
  return cell;
}

// Of runs that are ranked one by one.
function bestRun(runs, goal) {
  const [best] = bestFirst(runs, goal);
  const result = best?.status === "finished" && best.summary.get(goal.metric);
  if (typeof result !== "number") return "";
  const doubt = wentNotFinite(best) ? ` It was not finite at step ${showValue(best.not_finite_at)}.` : "";
  return `Best: ${best.label}, with ${goal.metric} ${showValue(result)}.${doubt} `;
}

function buildTable() {
  const all = element("th", {}, chooser(topItems, "all runs"));
  const head = element("thead", {}, element("tr", {}, all, ...columns.map(heading)));
  find("#runs table").append(head, element("tbody"));
  items.forEach(buildRow);
  orderRows();
  for (const { verdict, caption, settings: [first] } of report.means) {
    const sweep = topItems.some((item) => item.means !== first.means)
      ? `${first.members[0].label.replace(/\/\d+$/, "")}: ` : "";
    const text = withSign(`${sweep}${verdict.join(" ")} `);
    find("#verdicts").append(element("p", {}, text, note(withSign(`${caption}.`))));
  }
  if (report.goal && !settings.length) {
    find("#verdicts").append(element("p", {}, bestRun(report.runs, report.goal)));
  }
}

function drawChoice() {
  for (const item of items) item.box.checked = Boolean(item.isShown);
  const shown = shownItems().length;
  const checked = topItems.every((item) => item.isShown);
  Object.assign(find("#runs thead input"), { checked, indeterminate: shown > 0 && !checked });
  let text = `Curves, timing and samples show the ${shown} ticked of ${count(items.length, "run")}.`;
  if (settings.length) {
    text = "Curves show a ticked setting's mean; timing and samples show one of its runs.";
  } else if (checked) text = "";
  find("#runs > .note").textContent = shown ? text : NONE_TICKED;
}
