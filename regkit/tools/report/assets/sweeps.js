// For each sweep, its result against each parameter.

function parameterAxis(values, isLog) {
  const distinct = [...new Set(values)];
  const ticktext = distinct.map((value) => plain(shorten(value ?? "", 24)));
  if (!distinct.every(isNumeric)) {
    const range = [-0.5, distinct.length - 0.5];
    const ticks = { tickvals: [...distinct.keys()], ticktext, range };
    return [(value) => distinct.indexOf(value), ticks];
  }
  const numbers = distinct.map(Number);
  const [least, most] = [Math.min(...numbers), Math.max(...numbers)];
  const type = least > 0 && (isLog || most >= 20 * least) ? "log" : "linear";
  return [Number, { type, ...(numbers.length <= 8 && { tickvals: numbers, ticktext }) }];
}

function sweepFigure(sweep, at, metric) {
  const values = sweep.points.map((point) => point.values[at]);
  const [place, xaxis] = parameterAxis(values, sweep.axes[at].is_log);
  const points = sweep.points.map((point) => ({ ...point, run: runsByLabel.get(point.run) }));
  const hasResult = ({ run }) => typeof run.summary.get(metric) === "number";
  const describe = ({ run, values }) => [
    `${run.label} (${run.status})`,
    `${metric}: ${showValue(run.summary.get(metric))}`,
    ...sweep.axes.map(({ key }, position) => `${key}=${values[position]}`),
  ].map((text) => plain(shorten(text))).join("<br>");
  const trace = (some, y, symbol, more) => ({
    mode: "markers", x: some.map((point) => place(point.values[at])), y: some.map(y),
    text: some.map(describe), hovertemplate: "%{text}<extra></extra>",
    marker: { size: 10, color: some.map(({ run }) => colour(run.number)), symbol: some.map(symbol) },
    ...more,
  });
  const waits = ({ run }) => ["queued", "running", "unstarted"].includes(run.status);
  const lost = points.filter((point) => !hasResult(point) && !waits(point));
  const symbol = ({ run }) => (run.status === "finished" ? "circle" : "circle-open");
  return [
    [
      trace(points.filter(hasResult), ({ run }) => run.summary.get(metric), symbol),
      trace(lost, () => 1, () => "x", { yaxis: "y2", cliponaxis: false }),
    ],
    layout({
      xaxis: axis(xaxis),
      yaxis: axis({ type: find("#log-y").checked ? "log" : "linear" }),
      yaxis2: { overlaying: "y", range: [0, 1], fixedrange: true, visible: false },
    }),
  ];
}

function buildSweeps() {
  for (const sweep of report.sweeps) {
    const names = [...new Set([sweep.metric, ...metricNames("summary")])];
    const options = names.map((name) => element("option", { value: name }, name));
    const metric = element("select", { onchange: redraw, ariaLabel: "Result" }, ...options);
    const runs = sweep.points.map((point) => runsByLabel.get(point.run));
    const [best] = bestFirst(runs, sweep.metric, sweep.lower);
    const result = best?.status === "finished" && best.summary.get(sweep.metric);
    const verdict = typeof result === "number"
      ? `Best: ${best.label}, with ${sweep.metric} ${showValue(result)}. ` : "";
    const title = report.sweeps.length > 1 ? `Parameters of ${sweep.label}` : "Parameters";
    const charts = sweep.axes.map(({ key }, at) => card(
      element("h3", {}, key), plot(() => sweepFigure(sweep, at, metric.value)),
    ));
    find("#sweeps").append(element(
      "section", {},
      element("div", { className: "heading" }, element("h2", {}, title), metric,
        note(`${verdict}○ not finished, ✕ no result`)),
      element("div", { className: "grid" }, ...charts),
    ));
  }
}
