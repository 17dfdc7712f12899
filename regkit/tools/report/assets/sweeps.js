// For each sweep, its result against each parameter.

// `place` gives a value's x, moved aside by a share of the axis.
function parameterAxis(values, isLog) {
  const distinct = [...new Set(values)];
  const ticktext = distinct.map((value) => plain(shorten(value ?? "", 24)));
  if (!distinct.every(isNumeric)) {
    const range = [-0.5, distinct.length - 0.5];
    const place = (value, aside) => distinct.indexOf(value) + aside * distinct.length;
    return { place, room: 1 / distinct.length, ticks: { tickvals: [...distinct.keys()], ticktext, range } };
  }
  const numbers = distinct.map(Number);
  const [least, most] = [Math.min(...numbers), Math.max(...numbers)];
  const type = least > 0 && (isLog || most >= 20 * least) ? "log" : "linear";
  const along = numbers.map(type === "log" ? Math.log10 : Number).sort((a, b) => a - b);
  const span = along.at(-1) - along[0] || 1;
  const room = Math.min(1, ...along.slice(1).map((each, at) => (each - along[at]) / span));
  const place = (value, aside) => (type === "log" ? value * 10 ** (aside * span) : Number(value) + aside * span);
  const range = [along[0] - 0.15 * span, along.at(-1) + 0.15 * span];
  // The labels of close values would overprint.
  return { place, room, ticks: { type, range, ...(room > 0.1 && { tickvals: numbers, ticktext }) } };
}

// Dots with the same value and nearly the same result go side by side, within `room`.
function moveApart(dots, room, scale) {
  const heights = dots.map((dot) => scale(dot.y)).filter(Number.isFinite);
  const near = 0.07 * (Math.max(...heights) - Math.min(...heights));
  const clusters = [];
  const latest = new Map();
  for (const dot of [...dots].sort((a, b) => a.y - b.y)) {
    const last = latest.get(dot.value);
    if (last && scale(dot.y) - scale(last.at(-1).y) <= near) last.push(dot);
    else clusters.push(latest.set(dot.value, [dot]).get(dot.value));
  }
  for (const cluster of clusters) {
    const gap = Math.min(0.04, Math.min(0.28, Math.max(0.7 * room, 0.08)) / cluster.length);
    cluster.forEach((dot, at) => { dot.aside = gap * (at - (cluster.length - 1) / 2); });
  }
}

// A dot for each setting, but against an averaged key a dot for each run.
function dotsOf(sweep, at) {
  const dots = new Map();
  for (const { run, values } of sweep.points) {
    const isAveraged = run.setting && !run.setting.means.over.includes(sweep.axes[at].key);
    const item = isAveraged ? run.setting : run;
    const lines = isAveraged ? item.notes : sweep.axes.map(({ key }, position) => `${key}=${values[position]}`);
    dots.set(item, { item, lines, value: values[at] });
  }
  return [...dots.values()];
}

// An unticked run has its setting's colour.
const tint = (item) => (item.isShown ? item : item.setting ?? item);

function sweepFigure(sweep, at, metric) {
  const dots = dotsOf(sweep, at).map((dot) => ({ ...dot, y: finite(dot.item.summary.get(metric)) }));
  const { place, room, ticks } = parameterAxis(dots.map((dot) => dot.value), sweep.axes[at].is_log);
  const isLog = find("#log-y").checked;
  const describe = ({ item, lines }) => [
    `${nameLines(item).map(plain).join("<br>")} (${plain(statusText(item))})`,
    ...[`${withUnit(metric)}: ${showResult(item, metric)}`, ...lines].map((text) => plain(shorten(text))),
  ].join("<br>");
  const trace = (some, symbol, more) => ({
    mode: "markers", x: some.map((dot) => place(dot.value, dot.aside)), y: some.map((dot) => dot.y),
    text: some.map(describe), hovertemplate: "%{text}<extra></extra>", cliponaxis: false,
    marker: { size: 10, color: some.map(({ item }) => colour(tint(item))), symbol: some.map(symbol) },
    ...more,
  });
  const waits = (run) => ["queued", "running", "unstarted"].includes(run.status);
  const found = dots.filter((dot) => dot.y != null);
  const lost = dots.filter((dot) => dot.y == null && !runsOf(dot.item).every(waits))
    .map((dot) => ({ ...dot, y: 1 }));
  moveApart(found, room, isLog ? Math.log10 : Number);
  moveApart(lost, room, Number);
  const symbol = ({ item }) => (item.is_complete ?? statusText(item) === "finished" ? "circle" : "circle-open");
  const array = found.map(({ item }) => item.spread.get(metric)?.std ?? null);
  const error_y = { array, visible: array.some(Boolean), color: theme.faint, thickness: 1, width: 3 };
  return [
    [trace(found, symbol, { error_y }), trace(lost, () => "x", { yaxis: "y2" })],
    layout({
      xaxis: axis(ticks),
      yaxis: axis({ type: isLog ? "log" : "linear" }),
      yaxis2: { overlaying: "y", range: [0, 1], fixedrange: true, visible: false },
    }),
  ];
}

function describeSweep(sweep, at, metric) {
  const x = sweep.axes[at].key;
  const coloured = new Set(dotsOf(sweep, at).map(({ item }) => tint(item)));
  const named = shownItems().filter((item) => coloured.has(item));
  return { title: `${metric} against ${x}`, x, y: withUnit(metric), items: named };
}

function buildSweeps() {
  for (const sweep of report.sweeps) {
    const names = [...new Set([sweep.metric, ...metricNames("summary")])];
    const options = names.map((name) => element("option", { value: name }, withUnit(name)));
    const metric = element("select", { onchange: redraw, ariaLabel: "Result" }, ...options);
    const runs = sweep.points.map((point) => point.run);
    const key = runs.some((run) => run.setting)
      ? "● mean ± std, ○ not all runs ended well, ✕ no result"
      : `${bestRun(runs, sweep)}○ not finished or not finite, ✕ no result`;
    const title = report.sweeps.length > 1 ? `Parameters of ${sweep.label}` : "Parameters";
    const charts = sweep.axes.map((each, at) => card(
      element("h3", {}, each.key),
      plot(() => sweepFigure(sweep, at, metric.value), () => describeSweep(sweep, at, metric.value)),
    ));
    find("#sweeps").append(element(
      "section", {},
      element("div", { className: "heading" }, element("h2", {}, title), metric, note(key)),
      element("div", { className: "grid" }, ...charts),
    ));
  }
}
