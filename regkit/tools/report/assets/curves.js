// A chart for each metric, with a line for each chosen run.

// An exponential moving average, corrected so that it does not start from zero.
function smooth(values, weight) {
  let [mean, total] = [0, 0];
  return values.map((value) => {
    if (typeof value !== "number") return value;
    total = total * weight + 1;
    mean += (value - mean) / total;
    return mean;
  });
}

function line(run, x, values, more) {
  const y = values.map((value) => (typeof value === "number" ? value : null));
  // A point with no neighbour has no line to show it.
  const size = y.map((_, at) => (y.length <= 20 || (y[at - 1] ?? y[at + 1]) == null ? 5 : 0));
  const color = colour(run.number);
  return {
    x, y,
    name: plain(shorten(run.label)),
    meta: [settingsOf(run).map((text) => `<br>${plain(shorten(text))}`).join("")],
    mode: size.includes(5) ? "lines+markers" : "lines",
    line: { color, width: 1.6 },
    marker: { color, size, opacity: 1, line: { width: 0 } },
    hoverlabel: { bordercolor: color },
    hovertemplate: "<b>%{y:.6~g}</b> at step %{x:,}<br>%{fullData.name}%{meta[0]}<extra></extra>",
    ...more,
  };
}

function linesOf(run, curve) {
  const weight = find("#smoothing").valueAsNumber;
  if (!weight || curve.x.length < 2) return [line(run, curve.x, curve.y)];
  const { x, y } = curve.means ?? curve;
  return [
    line(run, curve.x, curve.y, { opacity: 0.2, hoverinfo: "skip", hovertemplate: null }),
    line(run, x, smooth(y, weight)),
  ];
}

// Marks lie on an axis of their own, from 0 to 1, so that no zoom or scale hides them.
function marksOf(run, curve) {
  const color = colour(run.number);
  const mark = (more) => ({
    yaxis: "y2", cliponaxis: false, hoverlabel: { bordercolor: color },
    hovertemplate: `%{text} at step %{x:,}<br>%{meta[0]}<extra></extra>`,
    meta: [plain(shorten(run.label))], ...more,
  });
  const marks = run.restarts.map(({ step, after }) => mark({
    name: "restart", x: [step, step], y: [0, 1], mode: "lines+markers",
    text: Array(2).fill(`${plain(after)}<br>Restarted`),
    line: { color, width: 1, dash: "dot" },
    marker: { color, symbol: "triangle-down", size: [0, 9], opacity: 1, line: { width: 0 } },
  }));
  const places = [...curve.y.keys()].filter((at) => typeof curve.y[at] !== "number");
  if (places.length) {
    marks.push(mark({
      name: "not finite", mode: "markers", marker: { color, symbol: "x", size: 7 },
      x: places.map((at) => curve.x[at]), y: places.map(() => 0.96),
      text: places.map((at) => curve.y[at]),
    }));
  }
  return marks;
}

function curvesFigure(name) {
  const runs = shownRuns().filter((run) => run.curves.has(name));
  const traces = [linesOf, marksOf].flatMap((of) => runs.flatMap((r) => of(r, r.curves.get(name))));
  // A zoom lasts until the axis changes its scale.
  const scale = (box) => {
    const type = find(box).checked ? "log" : "linear";
    return { type, uirevision: type };
  };
  return [traces, layout({
    uirevision: "kept",
    xaxis: axis({ ...scale("#log-x"), exponentformat: "SI" }),
    yaxis: axis(scale("#log-y")),
    yaxis2: { overlaying: "y", range: [0, 1], fixedrange: true, visible: false },
  })];
}

function buildCurves() {
  const cards = metricNames("curves").map((name) => {
    const most = Math.max(...report.runs.map((run) => run.curves.get(name)?.logged ?? 0));
    const thinned = note(most ? ` thinned from ${showValue(most)} points, spikes kept` : "");
    const made = card(element("h3", {}, name, thinned), plot(() => curvesFigure(name)));
    made.dataset.metric = name;
    return made;
  });
  find("#curves .grid").append(...(cards.length ? cards : [note("Nothing has been logged yet.")]));
  find("#log-x").onchange = find("#log-y").onchange = redraw;
  find("#smoothing").oninput = ({ target }) => {
    find("#curves output").value = target.value;
    redraw();
  };
  find("#filter").oninput = ({ target }) => {
    const wanted = target.value.toLowerCase();
    for (const each of cards) each.hidden = !each.dataset.metric.toLowerCase().includes(wanted);
  };
}

function drawLegend() {
  const values = (run) => (report.keys.length > 3 ? "" : [...run.config.values()].join(", "));
  find("#legend").replaceChildren(...shownRuns().map((run) => element(
    "span", { title: settingsOf(run).join("\n") }, nameOf(run), " ", note(shorten(values(run), 40)),
  )));
}
