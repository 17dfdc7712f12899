// Puts the page together.

function drawChosen() {
  drawChoice();
  drawStudies();
  drawLegend();
  drawTiming();
  drawSamples();
  chooseCharts();
  paintSwatches();
  redraw();
}

function drawAll(isDark) {
  setTheme(isDark);
  drawChosen();
}

const tally = new Map();
for (const status of report.runs.map(statusText)) tally.set(status, (tally.get(status) ?? 0) + 1);
find("#tally").textContent = [...tally].map(([status, runs]) => `${runs} ${status}`).join(", ");

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
setTheme(prefersDark.matches);
buildStudies();
buildTable();
buildFailures();
buildTiming();
buildSweeps();
buildCurves();

prefersDark.onchange = () => drawAll(prefersDark.matches);
find("#theme").onclick = () => drawAll(!theme.isDark);
drawAll(prefersDark.matches);
