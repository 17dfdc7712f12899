// The report's data, and what the reader has chosen to see of it.

const report = JSON.parse(document.getElementById("data").textContent);
const MOST_AT_FIRST = 10;

for (const run of report.runs) {
  // Maps, because a metric may be called "constructor".
  for (const part of ["config", "summary", "curves", "samples"]) {
    run[part] = new Map(Object.entries(run[part]));
  }
}

const runsByLabel = new Map(report.runs.map((run) => [run.label, run]));
const shownRuns = () => report.runs.filter((run) => run.isShown);
const isNumeric = (value) => String(value).trim() !== "" && Number.isFinite(Number(value));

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

// As `regkit sweep` ranks them: finished points first, and no result last.
function bestFirst(runs, metric, lower) {
  const cost = (run) => {
    const value = run.summary.get(metric);
    return typeof value === "number" ? (lower ? value : -value) : Number.MAX_VALUE;
  };
  const isOpen = (run) => run.status !== "finished";
  return [...runs].sort((a, b) => isOpen(a) - isOpen(b) || cost(a) - cost(b));
}

if (report.sweeps.length === 1) {
  report.runs = bestFirst(report.runs, report.sweeps[0].metric, report.sweeps[0].lower);
}
report.runs.forEach((run, number) => {
  run.number = number;
  run.isShown = number < MOST_AT_FIRST;
});
