// What all charts share. Each is drawn only when it comes near the screen.

// Plotly reads tags and entities in labels.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const shorten = (text, most = 60) => (text.length > most ? `…${text.slice(1 - most)}` : text);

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
  const legend = named.map((item) => ({
    x: [null], y: [null], mode: "markers", marker: { color: colour(item), size: 10 },
    name: plain(shorten([item.label, ...legendNotes(item)].join("  "), 110)),
  }));
  const own = area.data.map((trace) => ({ ...trace, showlegend: !named.length }));
  const made = structuredClone(area.layout);
  const below = 20 * (legend.length || 1);
  Object.assign(made, {
    title: { text: plain(title), subtitle: { text: plain(report.title) }, font: { color: theme.text } },
    font: { ...made.font, size: 13 },
    margin: { l: 70, r: 30, t: 90, b: 70 + below },
    showlegend: true,
    legend: { ...made.legend, x: 0, y: -0.16, yanchor: "top", maxheight: below + 40 },
  });
  made.xaxis.title = { text: plain(x) };
  made.yaxis.title = { text: plain(y) };
  const filename = title.replace(/[^\p{L}\p{N}_.]+/gu, "-").replace(/^[-.]+|[-.]+$/g, "") || "chart";
  const size = { width: 1000, height: 560 + below, scale: 2 };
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

function axis(more) {
  return {
    gridcolor: theme.line, linecolor: theme.line, zeroline: false, automargin: true,
    exponentformat: "e", minorloglabels: "complete", ...more,
  };
}

function layout(more) {
  return {
    margin: { l: 48, r: 12, t: 12, b: 28 },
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
    if (isNew) area.on("plotly_relayout", () => fitLogTicks(area));
    fitLogTicks(area);
  }
}

function redraw() {
  for (const state of plots.values()) state.isStale = true;
  drawStale();
}
