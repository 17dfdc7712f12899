// What all charts share. Each is drawn only when it comes near the screen.

// Plotly reads tags and entities in labels.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const shorten = (text, most = 60) => (text.length > most ? `…${text.slice(1 - most)}` : text);

const PLOT_CONFIG = {
  displaylogo: false,
  responsive: true,
  showTips: false,
  doubleClick: "autosize",
  modeBarButtons: [["zoom2d", "pan2d", "autoScale2d", "toImage"]],
};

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
function plot(figure) {
  const area = element("div", { className: "plot" });
  plots.set(area, { figure, isStale: true, isNear: false });
  watcher.observe(area);
  return area;
}

function drawStale() {
  for (const [area, state] of plots) {
    if (!area.isConnected) {
      watcher.unobserve(area);
      plots.delete(area);
      Plotly.purge(area);
    } else if (state.isStale && state.isNear) {
      state.isStale = false;
      Plotly.react(area, ...state.figure(), PLOT_CONFIG);
    }
  }
}

function redraw() {
  for (const state of plots.values()) state.isStale = true;
  drawStale();
}
