// What all charts share. Each is drawn only when it comes near the screen.

// Plotly reads tags and entities in labels.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const shorten = (text, most = 60) => (text.length > most ? `…${text.slice(1 - most)}` : text);
// A setting's name has a line for each key, since any of them may be what tells it from the others.
const nameLines = (item) => (item.parts ?? [item.label]).map((text) => shorten(text));

const MARGIN = { l: 48, r: 12, t: 12, b: 28 };
const PLOT_CONFIG = {
  displaylogo: false,
  responsive: true,
  showTips: false,
  doubleClick: "autosize",
  modeBarButtons: [["zoom2d", "pan2d", "autoScale2d", {
    name: "download", title: "Download as PNG", icon: Plotly.Icons.camera, click: download,
  }]],
};

// On the page, the title and the legend stand outside the chart. A picture needs its own.
function download(area) {
  const { title, x, y, items: named = [] } = plots.get(area).describe();
  const names = named.map((item) => [item.parts ? nameLines(item).join(" ") : item.label, ...legendNotes(item)].join("  "));
  const legend = named.map((item, at) => ({
    x: [null], y: [null], mode: "markers", marker: { color: colour(item), size: 10 }, name: plain(names[at]),
  }));
  const own = area.data.map((trace) => ({ ...trace, showlegend: !named.length }));
  const made = structuredClone(area.layout);
  const above = made.margin.t;
  const below = 20 * (legend.length || 1);
  Object.assign(made, {
    title: {
      text: plain(title), subtitle: { text: plain(report.title) }, font: { color: theme.text },
      y: 1, yanchor: "top", pad: { t: 28 },
    },
    font: { ...made.font, size: 13 },
    margin: { l: 70, r: 30, t: 78 + above, b: 70 + below },
    showlegend: true,
    legend: { ...made.legend, x: 0, y: -0.16, yanchor: "top", maxheight: below + 40 },
  });
  made.xaxis.title = { text: plain(x) };
  made.yaxis.title = { text: plain(y) };
  const filename = title.replace(/[^\p{L}\p{N}_.]+/gu, "-").replace(/^[-.]+|[-.]+$/g, "") || "chart";
  const width = Math.max(1000, ...names.map((name) => 140 + 8 * name.length));
  const size = { width, height: 548 + above + below, scale: 2 };
  Plotly.downloadImage({ data: [...own, ...legend], layout: made }, { format: "png", filename, ...size });
}

// Given room for more ticks than three a decade, Plotly labels every digit, and 7, 8, 9 overprint.
function fitLogTicks(area) {
  const changes = {};
  for (const name of ["xaxis", "yaxis"]) {
    const { type, range, nticks } = area.layout?.[name] ?? {};
    if (type !== "log" || !range) continue;
    const most = Math.abs(range[1] - range[0]) > 1.25 ? 4 : 3;
    if (most !== nticks) changes[`${name}.nticks`] = most;
  }
  if (Object.keys(changes).length) Plotly.relayout(area, changes);
}

// Plotly centres a tip on its point when it fits on neither side. This moves it above or below.
function uncoverPoint(area, { bbox }) {
  const layer = area.querySelector(".hoverlayer");
  layer.removeAttribute("transform");
  const [tip, frame] = [layer, area].map((each) => each.getBoundingClientRect());
  const x = (bbox.x0 + bbox.x1) / 2 - area.offsetLeft + frame.left;
  const y = (bbox.y0 + bbox.y1) / 2 - area.offsetTop + frame.top;
  if (x < tip.left + 8 || x > tip.right - 8) return;
  const shift = y > frame.top + frame.height / 2 ? y - 10 - tip.bottom : y + 10 - tip.top;
  layer.setAttribute("transform", `translate(0 ${shift})`);
}

function axis(more) {
  return {
    gridcolor: theme.line, linecolor: theme.line, zeroline: false, automargin: true,
    exponentformat: "e", minorloglabels: "complete", ...more,
  };
}

function layout(more) {
  return {
    margin: { ...MARGIN },
    paper_bgcolor: theme.card,
    plot_bgcolor: theme.card,
    font: { family: "system-ui, sans-serif", size: 11, color: theme.faint },
    modebar: { bgcolor: theme.card, color: theme.faint, activecolor: theme.text },
    hoverlabel: { bgcolor: theme.card, font: { color: theme.text }, align: "left" },
    hovermode: "closest",
    showlegend: false,
    ...more,
  };
}

const plots = new Map();
const watcher = new IntersectionObserver((changes) => {
  for (const { target, isIntersecting } of changes) {
    if (plots.has(target)) plots.get(target).isNear = isIntersecting;
  }
  drawStale();
}, { rootMargin: "300px" });

// `figure` returns Plotly's traces and layout, and is asked again after each change.
// `describe` gives a download its title, the names of its axes, and the items for its legend.
function plot(figure, describe) {
  const area = element("div", { className: "plot" });
  plots.set(area, { figure, describe, isStale: true, isNear: false });
  watcher.observe(area);
  return area;
}

function drawStale() {
  for (const [area, state] of plots) {
    if (!state.isStale || !state.isNear || !area.offsetParent) continue;
    const isNew = !area.data;
    state.isStale = false;
    Plotly.react(area, ...state.figure(), PLOT_CONFIG);
    if (isNew) {
      area.on("plotly_relayout", () => fitLogTicks(area));
      area.on("plotly_hover", ({ points }) => uncoverPoint(area, points[0]));
    }
    fitLogTicks(area);
  }
}

function redraw() {
  for (const state of plots.values()) state.isStale = true;
  drawStale();
}
