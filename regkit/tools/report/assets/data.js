// The report's data, and what the reader has chosen to see of it.
// An item is what can be ticked: a run, or a setting, which is the mean of its `members`.

const report = JSON.parse(document.getElementById("data").textContent);
const MOST_AT_FIRST = 10;
const MOST_NOT_FINITE_AT_FIRST = 2;

const runsByLabel = new Map(report.runs.map((run) => [run.label, run]));
const isNumeric = (value) => String(value).trim() !== "" && Number.isFinite(Number(value));
const runsOf = (item) => item.members ?? [item];
const wentNotFinite = (item) => runsOf(item).some((run) => run.not_finite_at != null);

for (const sweep of report.sweeps) {
  for (const point of sweep.points) point.run = runsByLabel.get(point.run);
}
for (const means of report.means) {
  for (const setting of means.settings) {
    setting.members = setting.members.map((label) => runsByLabel.get(label));
    for (const run of setting.members) run.setting = setting;
    const [first] = setting.members;
    const folder = setting.members.length > 1 ? first.label.replace(/\/[^/]*$/, "") : first.label;
    setting.name = setting.pairs.join(" ");
    const parts = report.means.length > 1 || !setting.name ? [folder, ...setting.pairs] : setting.pairs;
    Object.assign(setting, { means, parts, label: parts.join(" ") });
  }
}
const settings = report.means.flatMap((means) => means.settings);
for (const item of [...report.runs, ...settings]) {
  // Maps, because a metric may be called "constructor".
  for (const part of ["config", "summary", "spread", "curves", "samples"]) {
    item[part] = new Map(Object.entries(item[part] ?? {}));
  }
}

// Results first, bookkeeping last.
function metricNames(part) {
  const starts = ["val/", "test/", "train/"];
  const place = (name) => {
    if (/^(time\/|parameters\/|epoch$)/.test(name)) return 9;
    const start = starts.findIndex((each) => name.startsWith(each));
    if (start < 0) return 8;
    return name.endsWith("/loss") ? start : 3 + start;
  };
  const names = new Set(report.runs.flatMap((run) => [...run[part].keys()]));
  return [...names].sort((a, b) => place(a) - place(b));
}

const UNITS = [[/^(best:)?time\//, "seconds"], [/^(best:)?memory\//, "MiB"]];
const unitOf = (name) => UNITS.find(([pattern]) => pattern.test(name))?.[1];
const withUnit = (name) => (unitOf(name) ? `${name} (${unitOf(name)})` : name);

// As `regkit sweep` ranks them: finished points first, and no result last.
function bestFirst(runs, { metric, lower }) {
  const cost = (run) => {
    const value = run.summary.get(metric);
    return typeof value === "number" ? (lower ? value : -value) : Number.MAX_VALUE;
  };
  const isOpen = (run) => run.status !== "finished";
  return [...runs].sort((a, b) => isOpen(a) - isOpen(b) || cost(a) - cost(b));
}

// Lists of items, each best first: the settings, each sweep's other points, and the other runs.
function rankings() {
  const single = (runs) => runs.filter((run) => !run.setting);
  const ofSweeps = report.sweeps.map((s) => bestFirst(single(s.points.map(({ run }) => run)), s));
  const swept = new Set(ofSweeps.flat());
  const rest = single(report.runs).filter((run) => !swept.has(run));
  const goal = report.goal ?? (report.sweeps.length === 1 && report.sweeps[0]);
  return [...report.means.map((means) => means.settings), ...ofSweeps, goal ? bestFirst(rest, goal) : rest];
}

const ranked = rankings();
let topItems = [...new Set(ranked.flat())];
if (!settings.length && (report.goal || report.sweeps.length === 1)) {
  topItems = bestFirst(report.runs, report.goal ?? report.sweeps[0]);
}
const items = topItems.flatMap((item) => [item, ...(item.members ?? [])]);
const shownItems = () => items.filter((item) => item.isShown);
const rankingMetrics = [...new Set(
  [report.goal, ...report.means, ...report.sweeps].map((each) => each?.metric).filter(Boolean),
)];

// A ticked item holds the first colour that was free, so no two share one.
function setShown(some, isShown) {
  const changed = some.filter((item) => Boolean(item.isShown) !== isShown);
  const taken = new Set(shownItems().map((item) => item.slot));
  let free = 0;
  for (const item of changed) {
    while (taken.has(free)) free += 1;
    Object.assign(item, { isShown, slot: isShown ? free++ : null });
  }
}

// The best of each sweep, then what went NaN, then the next best of each in turn.
function itemsAtFirst() {
  const ofSweep = ({ points }) => {
    const own = new Set(points.map(({ run }) => run.setting ?? run));
    return ranked.flat().filter((item) => own.has(item));
  };
  const lists = [...report.sweeps.map(ofSweep), ...ranked];
  const inPlace = (place) => lists.map((list) => list[place]).filter(Boolean);
  const chosen = new Set(inPlace(0));
  const next = Array.from({ length: MOST_AT_FIRST }, (_, place) => inPlace(place)).flat();
  for (const item of [...topItems.filter(wentNotFinite).slice(0, MOST_NOT_FINITE_AT_FIRST), ...next]) {
    if (chosen.size < MOST_AT_FIRST) chosen.add(item);
  }
  return topItems.filter((item) => chosen.has(item));
}

setShown(itemsAtFirst(), true);
