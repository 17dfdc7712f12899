// Failures, timing and samples.

// Only these add up to a step: a user's spans lie inside them.
const STEP_PARTS = ["data", "forward", "backward", "update"];
const STEP_COLOURS = ["#d9b36c", "#8fb3d1", "#527699", "#9a9fa8"]; // unlike any run's

function buildFailures() {
  const gist = (text) => shorten(text.trim().split("\n").at(-1), 120);
  const panel = (name, title, text, open) => element(
    "details", { className: "card", open },
    element("summary", {}, name, " ", note(`${title}: ${gist(text)}`)),
    element("pre", {}, text),
  );
  const panels = report.damage.map((text) => panel(report.title, "damaged", text, true));
  for (const run of report.runs) {
    const damage = run.damage.map((text) => ({ title: "damaged", text }));
    for (const { title, text } of [...damage, ...run.failures]) {
      const matters = title === "damaged" || ["failed", "diverged", "dead"].includes(run.status);
      panels.push(panel(nameOf(run), title, text, matters && panels.length < 4));
    }
  }
  find("#failures").hidden = !panels.length;
  find("#failures .list").replaceChildren(...panels);
}

const timingHeight = (runs) => 80 + 26 * runs.length;

function timingFigure(runs) {
  const y = [...runs.keys()];
  const traces = STEP_PARTS.map((name, number) => ({
    type: "bar", orientation: "h", name, y,
    x: runs.map((run) => 1e3 * (run.timing.find((span) => span.name === name)?.mean ?? 0)),
    marker: { color: STEP_COLOURS[number], line: { color: theme.card, width: 1 } },
    hovertemplate: `${name}: %{x:.4~g} ms<extra></extra>`,
  }));
  const label = (run) => (run.setting?.name ? `${run.setting.name}, ${run.label}` : run.label);
  const ticktext = runs.map((run) => `${plain(shorten(label(run), 50))} `);
  return [traces, layout({
    height: timingHeight(runs), barmode: "stack", bargap: 0.35, showlegend: true,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
    xaxis: axis({ ticksuffix: " ms" }),
    yaxis: axis({ tickvals: y, ticktext, autorange: "reversed", showgrid: false }),
  })];
}

// A ticked setting has too many runs to show them all, so its first with that part stands for it.
function shownRunsWith(has) {
  return [...new Set(shownItems().map((item) => runsOf(item).find(has)).filter(Boolean))];
}

const isTimed = (run) => run.timing.length > 0;
const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));

function spanRows(runs) {
  const ms = (seconds) => showValue(Number((seconds * 1e3).toPrecision(4)));
  return runs.flatMap((run) => run.timing.map((span) => row("td", [
    nameOf(run), span.name, showValue(span.count), ms(span.mean), ms(span.p95),
    `rank ${span.slowest_rank} (${ms(span.slowest_mean)})`,
  ])));
}

function buildTiming() {
  const head = row("th", ["run", "span", "count", "mean ms", "p95 ms", "slowest (mean ms)"]);
  const table = element("table", {}, element("thead", {}, head), element("tbody"));
  const describe = () => ({ title: "A mean step", x: "time", y: "" });
  find("#timing .list").append(
    card(element("h3", {}, "A mean step"), plot(() => timingFigure(shownRunsWith(isTimed)), describe)),
    element("details", { className: "card" }, element("summary", {}, "All spans"),
      element("div", { className: "scrolls" }, table)),
  );
}

// Why a part that some run has is empty.
function whyEmpty(what) {
  return shownItems().length ? `No ticked run has ${what}. Tick one that has.` : NONE_TICKED;
}

function drawTiming() {
  const runs = shownRunsWith(isTimed);
  const why = report.runs.some(isTimed)
    ? whyEmpty("timings") : "Run with debug.timing=true to see a step's parts.";
  find("#timing > .note").textContent = runs.length ? "" : why;
  find("#timing .list").hidden = !runs.length;
  find("#timing tbody").replaceChildren(...spanRows(runs));
  find("#timing .plot").style.height = `${timingHeight(runs)}px`;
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
  const names = [run.setting, run].filter(Boolean).map(nameOf);
  return card(element("div", { className: "heading" }, title, ...names, slider, caption), body);
}

function drawSamples() {
  const names = metricNames("samples");
  const cards = names.flatMap((name) => shownRunsWith((run) => run.samples.has(name)).map((run) => {
    run.cards ??= new Map(); // kept, with the place of each slider
    if (!run.cards.has(name)) run.cards.set(name, sampleCard(run, name));
    return run.cards.get(name);
  }));
  find("#samples").hidden = !names.length;
  find("#samples > .note").textContent = cards.length ? "" : whyEmpty("samples");
  find("#samples .grid").replaceChildren(...cards);
}
