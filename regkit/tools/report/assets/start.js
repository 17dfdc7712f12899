// Puts the page together.

function drawChosen() {
  drawChoice();
  drawLegend();
  drawTiming();
  drawSamples();
  redraw();
}

function drawAll(isDark) {
  setTheme(isDark);
  drawRows();
  drawFailures();
  drawChosen();
}

const tally = new Map();
for (const { status } of report.runs) tally.set(status, (tally.get(status) ?? 0) + 1);
find("#tally").textContent = [...tally].map(([status, count]) => `${count} ${status}`).join(", ");

buildTable();
buildSweeps();
buildCurves();

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
prefersDark.onchange = () => drawAll(prefersDark.matches);
find("#theme").onclick = () => drawAll(!theme.isDark);
drawAll(prefersDark.matches);
