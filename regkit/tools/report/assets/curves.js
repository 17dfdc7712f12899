// A chart for each metric, with a line for each chosen run, and a band around a setting's mean.

const MOST_NAMED_RESTARTS = 3;
const MOST_IN_LEGEND = 12;
const LABEL_HEIGHT = 14;
const finite = (value) => (typeof value === "number" ? value : null);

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

// `reading` is the first line of the tip.
function line(item, x, values, reading, more) {
  const isLog = find("#log-y").checked;
  const y = values.map((value) => (isLog && value <= 0 ? null : finite(value)));
  // A point with no neighbour has no line to show it.
  const size = y.map((_, at) => (y.length <= 20 || (y[at - 1] ?? y[at + 1]) == null ? 5 : 0));
  const color = colour(item);
  return {
    x, y,
    name: plain(item.label),
    meta: [[...nameLines(item), ...settingsOf(item).slice(0, 4)].map((text) => plain(shorten(text))).join("<br>")],
    mode: size.includes(5) ? "lines+markers" : "lines",
    line: { color, width: 1.6 },
    marker: { color, size, opacity: 1, line: { width: 0 } },
    hoverlabel: { bordercolor: color },
    hovertemplate: `${reading}<br>%{meta[0]}<extra></extra>`,
    ...more,
  };
}

// One standard deviation each way, as an outline around each stretch that has one.
function band(item, { x, std, n }, mean, weight) {
  const spread = smooth(std.map((value, at) => (n[at] > 1 ? finite(value) : null)), weight);
  // A log scale has no place for mean - std <= 0, so there the lower edge mirrors the upper.
  const isLog = find("#log-y").checked;
  const edge = (at, side) => (isLog ? mean[at] * (1 + spread[at] / mean[at]) ** side : mean[at] + side * spread[at]);
  const stretches = [[]];
  for (const at of x.keys()) {
    if (spread[at] != null && finite(mean[at]) != null && (!isLog || mean[at] > 0)) stretches.at(-1).push(at);
    else if (stretches.at(-1).length) stretches.push([]);
  }
  const outline = (of) => stretches.flatMap((some) => [
    ...some.map((at) => of(at, 1)), ...some.map((at) => of(at, -1)).reverse(), null,
  ]);
  return {
    name: "band", x: outline((at) => x[at]), y: outline(edge),
    // A single step, such as a test's, has no area, so its outline is the error bar.
    mode: "lines", line: { color: colour(item), width: stretches.some((some) => some.length > 1) ? 0 : 6 },
    fill: "toself", fillcolor: colour(item), opacity: 0.2, hoverinfo: "skip",
  };
}

// Where some of a setting's runs have ended or are not finite, the mean is of the rest, and dashed.
function dashedWherePartial(item, trace, n) {
  const isWhole = (at) => (n[at] ?? Infinity) >= item.members.length;
  if (n.every((_, at) => isWhole(at))) return [trace];
  const only = (keep) => trace.y.map((value, at) => (keep(at) ? value : null));
  const partial = only((at) => !(isWhole(at - 1) && isWhole(at) && isWhole(at + 1)));
  return [{ ...trace, y: only(isWhole) }, { ...trace, y: partial, line: { ...trace.line, dash: "4px,3px" } }];
}

function linesOf(item, curve, unit) {
  const weight = curve.x.length < 2 ? 0 : find("#smoothing").valueAsNumber;
  const source = (weight && curve.means) || curve;
  const y = weight ? smooth(source.y, weight) : source.y;
  const text = source.n?.map((n, at) => {
    const spread = n > 1 ? ` ± ${showValue(Number(Number(source.std[at]).toPrecision(3)))}` : "";
    return `${spread} (${n} of ${count(item.members.length, "run")})`;
  });
  const value = (of, more = "") => `<b>%{${of}:.6~g}${unit}</b>${more}`;
  const spread = text ? "%{text}" : "";
  const plainly = `${value("y", spread)} at step %{x:,}`;
  let traces = [line(item, source.x, y, plainly, { text })];
  if (weight) {
    // A thinned curve is smoothed from the means of its stretches, which nobody logged.
    const raw = curve.means ? "mean of nearby steps" : text ? "mean as logged" : "logged";
    const both = `${raw} ${value("customdata", spread)} at step %{x:,}<br>smoothed ${value("y")}`;
    traces = [line(item, source.x, y, both, { text, customdata: source.y })];
  }
  if (item.members) return [band(item, source, y, weight), ...dashedWherePartial(item, traces[0], source.n)];
  const faint = line(item, curve.x, curve.y, `logged ${plainly}`, { opacity: 0.2 });
  // The faint line of a thinned curve has the only logged values, spikes among them.
  if (!curve.means) Object.assign(faint, { hoverinfo: "skip", hovertemplate: null });
  return weight ? [faint, ...traces] : traces;
}

// Equal dots become rings around each other, the first drawn being the largest.
function nestEqualDots(traces) {
  const above = new Map();
  for (const { x, y, marker, name, opacity } of traces.filter((trace) => trace.marker).reverse()) {
    for (const at of opacity ? [] : x.keys()) {
      if (!marker.size[at] || y[at] == null) continue;
      const place = `${x[at]} ${y[at]}`;
      above.set(place, (above.get(place) ?? new Set()).add(name));
      marker.size[at] = 5 + 4 * Math.min(above.get(place).size - 1, 9);
    }
  }
}

function restartsOf(run) {
  const restarts = run.restarts.map(({ step, after }) => ({ step, cause: after, what: "Resumed" }));
  return run.parent ? [{ step: run.parent.step, cause: run.parent.run, what: "Forked" }, ...restarts] : restarts;
}

// Marks lie on an axis of their own, from 0 to 1, so that no zoom or scale hides them.
function marksOf(item, name, height) {
  const color = colour(item);
  const mark = (run, more) => ({
    yaxis: "y2", cliponaxis: false, hoverlabel: { bordercolor: color },
    hovertemplate: `%{text} step %{x:,}<br>%{meta[0]}<extra></extra>`,
    meta: [plain(shorten(run.label))], ...more,
  });
  const marks = (item.members ? [] : restartsOf(item)).map(({ step, cause, what }) => mark(item, {
    name: "restart", x: [step, step], y: [0, 1], mode: "lines+markers",
    text: Array(2).fill(`${plain(shorten(cause, 80))}<br>${what} from`),
    line: { color, width: 1, dash: "dot" },
    marker: { color, symbol: "triangle-down", size: [0, 9], opacity: 1, line: { width: 0 } },
  }));
  for (const run of runsOf(item)) {
    const places = notFinitePlaces(run, name).slice(0, item.members ? 1 : undefined);
    if (!places.length) continue;
    const { x, y } = run.curves.get(name);
    marks.push(mark(run, {
      name: "not finite", mode: "markers", marker: { color, symbol: "x", size: 7 },
      x: places.map((at) => x[at]), y: places.map(() => height), text: places.map((at) => `${y[at]} at`),
    }));
  }
  return marks;
}

function notFinitePlaces(run, name) {
  const y = run.curves.get(name)?.y ?? [];
  return [...y.keys()].filter((at) => finite(y[at]) == null);
}

// More than a few would leave the curves no room. The table and the legend have them all.
function restartLabels(shown, isLog) {
  const all = shown.filter((item) => !item.members)
    .flatMap((run) => restartsOf(run).map((restart) => ({ run, ...restart })))
    .filter(({ step }) => step > 0 || !isLog);
  const last = Math.max(...shown.flatMap(runsOf).map((run) => run.step ?? 0));
  const place = isLog ? Math.log10 : Number;
  return (all.length > MOST_NAMED_RESTARTS ? [] : all).map(({ run, step, what }) => ({
    text: `${what.toLowerCase()} from step ${showValue(step)}`, x: place(step),
    xanchor: place(step) > place(last) / 2 ? "right" : "left", font: { color: colour(run), size: 10 },
  }));
}

// A run on its way to NaN can reach 1e30, beside which the other curves are one flat line.
function rangeWithoutDivergence(shown, name) {
  const extent = (some) => {
    let [low, high] = [Infinity, -Infinity];
    for (const value of some.flatMap((item) => item.curves.get(name).y)) {
      if (finite(value) != null) [low, high] = [Math.min(low, value), Math.max(high, value)];
    }
    return [low, high];
  };
  const [low, high] = extent(shown.filter((item) => !wentNotFinite(item)));
  const span = high - low || Math.abs(high);
  const isSwamped = span > 0 && extent(shown.filter(wentNotFinite))[1] > high + 10 * span;
  return isSwamped && { minallowed: low - 0.06 * span, maxallowed: high + 0.25 * span };
}

const shownWith = (name) => shownItems().filter((item) => item.curves.has(name));

// How many forks lead to a run. A damaged record could make it its own ancestor.
function forkDepth(item) {
  const seen = new Set();
  for (let [run] = runsOf(item); run && !seen.has(run); run = runsByLabel.get(run.parent?.run)) seen.add(run);
  return seen.size;
}

function curvesFigure(name) {
  const shown = shownWith(name);
  const unit = { seconds: " s", MiB: " MiB" }[unitOf(name)] ?? "";
  // A fork has a copy of its parent's rows, so the parent is drawn over it.
  const lines = [...shown].sort((a, b) => forkDepth(b) - forkDepth(a))
    .flatMap((item) => linesOf(item, item.curves.get(name), unit));
  nestEqualDots(lines);
  // Each item's crosses get a row, so that they do not hide another's.
  const crossed = shown.filter((item) => runsOf(item).some((run) => notFinitePlaces(run, name).length));
  const height = (item) => 0.96 - Math.min(0.05, 0.5 / crossed.length) * crossed.indexOf(item);
  const marks = shown.flatMap((item) => marksOf(item, name, height(item)));
  // A zoom lasts until the axis changes its scale.
  const scale = (box) => {
    const type = find(box).checked ? "log" : "linear";
    return { type, uirevision: type };
  };
  const labels = restartLabels(shown, find("#log-x").checked);
  const limits = !find("#log-y").checked && rangeWithoutDivergence(shown, name);
  if (limits) labels.push({ text: "a run that diverged is off the scale", xref: "paper", x: 0, font: { size: 10 } });
  if (find("#log-y").checked && shown.some((item) => item.members?.length > 1)) {
    labels.push({ text: "band: mean + std, mirrored below", xref: "paper", x: 0, font: { size: 10 } });
  }
  // Each label has a row above the chart, where no curve or cross can reach it.
  const annotations = labels.map((label, at) => ({
    ...label, showarrow: false, borderpad: 0, yref: "paper", y: 1, yanchor: "bottom", yshift: 4 + LABEL_HEIGHT * at,
  }));
  return [[...lines, ...marks], layout({
    uirevision: "kept",
    annotations,
    margin: { ...MARGIN, t: Math.max(MARGIN.t, 6 + LABEL_HEIGHT * labels.length) },
    xaxis: axis({ ...scale("#log-x"), exponentformat: "SI" }),
    yaxis: axis({ ...scale("#log-y"), ticksuffix: unit, autorangeoptions: limits || {} }),
    yaxis2: { overlaying: "y", range: [0, 1], fixedrange: true, visible: false },
  })];
}

function describeCurves(name) {
  const weight = find("#smoothing").valueAsNumber;
  const title = weight ? `${name}, smoothed by ${weight}` : name;
  return { title, x: "step", y: withUnit(name), items: shownWith(name) };
}

function buildCurves() {
  const cards = metricNames("curves").map((name) => {
    const most = Math.max(...report.runs.map((run) => run.curves.get(name)?.logged ?? 0));
    const thinned = note(most ? ` thinned from ${showValue(most)} points, spikes kept` : "");
    const area = plot(() => curvesFigure(name), () => describeCurves(name));
    const made = card(element("h3", {}, withUnit(name), thinned), area);
    made.dataset.metric = name;
    return made;
  });
  find("#curves .grid").append(...cards);
  find("#log-x").onchange = find("#log-y").onchange = redraw;
  find("#smoothing").oninput = ({ target }) => {
    find("#curves output").value = target.value;
    redraw();
  };
  find("#filter").oninput = () => {
    chooseCharts();
    drawStale();
  };
}

function chooseCharts() {
  const wanted = find("#filter").value;
  const cards = [...find("#curves .grid").children];
  const matching = cards.filter((each) => each.dataset.metric.toLowerCase().includes(wanted.toLowerCase()));
  const kept = new Set(matching.filter((each) => shownWith(each.dataset.metric).length));
  for (const each of cards) each.hidden = !kept.has(each);
  let why = whyEmpty(wanted ? `a metric that matches “${wanted}”` : "logged a metric");
  if (!matching.length) why = cards.length ? `No metric matches “${wanted}”.` : "Nothing has been logged yet.";
  find("#curves > .note").textContent = kept.size ? "" : why;
}

function legendNotes(item) {
  if (item.members?.length === 1) return [item.members[0].label];
  if (item.members) return [`mean ± std of ${item.members.length} runs`];
  const texts = settingsOf(item);
  return [...texts.slice(0, 3).map((text) => shorten(text, 40)), ...(texts.length > 3 ? ["…"] : [])];
}

function drawLegend() {
  const shown = shownItems();
  find("#legend").replaceChildren(...shown.slice(0, MOST_IN_LEGEND).map((item) => element(
    "span", { title: settingsOf(item).join("\n") }, nameOf(item), " ",
    note([legendNotes(item).join(" "), ...(item.members ? [] : eventsOf(item))].filter(Boolean).join(", ")),
  )));
  const more = shown.length - MOST_IN_LEGEND;
  if (more > 0) find("#legend").append(note(`and ${showValue(more)} more: see the table`));
}
