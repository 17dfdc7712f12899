// Failures, timing and samples.

// Only these add up to a step: a user's spans lie inside them.
const STEP_PARTS = ["data", "forward", "backward", "update"];
const STEP_COLOURS = ["#d9b36c", "#8fb3d1", "#527699", "#9a9fa8"]; // unlike any run's

function drawFailures() {
  const gist = (text) => shorten(text.trim().split("\n").at(-1), 120);
  const panel = (name, title, text, open) => element(
    "details", { className: "card", open },
    element("summary", {}, name, " ", note(`${title}: ${gist(text)}`)),
    element("pre", {}, text),
  );
  const panels = report.damage.map((text) => panel("sweep", "damaged", text, true));
  for (const run of report.runs) {
    const damage = run.damage.map((text) => ({ title: "damaged", text }));
    for (const { title, text } of [...damage, ...run.failures]) {
      const matters = title === "damaged" || ["failed", "dead"].includes(run.status);
      panels.push(panel(nameOf(run), title, text, matters && panels.length < 4));
    }
  }
  find("#failures").hidden = !panels.length;
  find("#failures .list").replaceChildren(...panels);
}

function timingFigure(runs) {
  const y = [...runs.keys()];
  const traces = STEP_PARTS.map((name, number) => ({
    type: "bar", orientation: "h", name, y,
    x: runs.map((run) => 1e3 * (run.timing.find((span) => span.name === name)?.mean ?? 0)),
    marker: { color: STEP_COLOURS[number], line: { color: theme.card, width: 1 } },
    hovertemplate: `${name}: %{x:.4~g} ms<extra></extra>`,
  }));
  const ticktext = runs.map((run) => `${plain(shorten(run.label, 40))} `);
  return [traces, layout({
    barmode: "stack", bargap: 0.35, showlegend: true,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
    xaxis: axis({ ticksuffix: " ms" }),
    yaxis: axis({ tickvals: y, ticktext, autorange: "reversed", showgrid: false }),
  })];
}

function spanTable(runs) {
  const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
  const ms = (seconds) => showValue(Number((seconds * 1e3).toPrecision(4)));
  const rows = runs.flatMap((run) => run.timing.map((span) => row("td", [
    nameOf(run), span.name, showValue(span.count), ms(span.mean), ms(span.p95),
    `rank ${span.slowest_rank} (${ms(span.slowest_mean)})`,
  ])));
  const head = row("th", ["run", "span", "count", "mean ms", "p95 ms", "slowest (mean ms)"]);
  const table = element("table", {}, element("thead", {}, head), element("tbody", {}, ...rows));
  return element("details", { className: "card" }, element("summary", {}, "All spans"),
    element("div", { className: "scrolls" }, table));
}

function drawTiming() {
  const runs = shownRuns().filter((run) => run.timing.length);
  if (!runs.length) {
    find("#timing .list").replaceChildren(note("Run with debug.timing=true to see a step's parts."));
    return;
  }
  const bars = plot(() => timingFigure(runs));
  bars.style.height = `${80 + 26 * runs.length}px`;
  find("#timing .list").replaceChildren(card(element("h3", {}, "A mean step"), bars), spanTable(runs));
}

function sampleCard(run, name) {
  const samples = run.samples.get(name);
  const last = samples.length - 1;
  const slider = element("input", { type: "range", max: last, hidden: !last, ariaLabel: "Step" });
  const [caption, body] = [note(""), element("div")];
  slider.value = last;
  slider.oninput = () => {
    const { step, text, image, missing } = samples[slider.valueAsNumber];
    caption.textContent = `step ${showValue(step)}`;
    if (image) body.replaceChildren(element("img", { src: image, alt: `${name} at step ${step}` }));
    else body.replaceChildren(missing ? note(missing) : element("pre", {}, text));
  };
  slider.oninput();
  const title = element("h3", {}, name);
  return card(element("div", { className: "heading" }, title, nameOf(run), slider, caption), body);
}

function drawSamples() {
  const cards = metricNames("samples").flatMap(
    (name) => shownRuns().filter((run) => run.samples.has(name)).map((r) => sampleCard(r, name)),
  );
  find("#samples").hidden = !cards.length;
  find("#samples .grid").replaceChildren(...cards);
}
