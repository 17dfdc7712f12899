// A study's tables. A cell ticks the runs that it is the mean of.

function studyCell({ number, rest, is_best: isBest, runs: labels }) {
  const parts = [isBest ? element("strong", {}, number) : number, note(rest)];
  if (!labels.length) return element("td", {}, ...parts);
  const runs = labels.map((label) => runsByLabel.get(label));
  return element("td", {}, element("button", { runs, onclick: () => showOnly(runs) }, ...parts));
}

function buildStudies() {
  const isOneStudy = new Set(report.tables.map(({ study }) => study)).size === 1;
  for (const { study, name, header, rows, notes } of report.tables) {
    const headings = (texts, scope) => texts.map((text) => element("th", { scope, title: text }, text));
    const lines = rows.map(({ values, cells }) => element("tr", {}, ...headings(values, "row"), ...cells.map(studyCell)));
    const head = element("thead", {}, element("tr", {}, ...headings(header, "col")));
    const title = element("h2", {}, isOneStudy ? name : `${study}: ${name}`);
    find("#tables").append(element(
      "section", {},
      element("div", { className: "heading" }, title, note("Click a cell to see its runs.")),
      element("div", { className: "card scrolls" }, element("table", {}, head, element("tbody", {}, ...lines))),
      element("p", { className: "note" }, notes.join("\n")),
    ));
  }
}

function drawStudies() {
  const shown = shownItems().length;
  for (const button of document.querySelectorAll("#tables button")) {
    button.setAttribute("aria-pressed", button.runs.length === shown && button.runs.every((run) => run.isShown));
  }
}
