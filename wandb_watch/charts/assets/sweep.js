// The sweep page's controls: the colours, the run that stands out, and the run that is held against its neighbour.
const colourBy = document.getElementById("colour-by"), chooser = document.getElementById("chosen-run");
const embedded = page.draw, curves = page.specs.filter((chart) => chart.kind && !chart.pairs);
let pinned;

// `wanted` is a run's number, or a list of them.
function highlight(wanted = pinned) {
  const runs = wanted === undefined ? [] : [wanted].flat();
  for (const chart of curves) timeline.embolden(chart, runs.length ? runs.join() : undefined, (row) => runs.includes(row.members[0].run));
  for (const row of document.querySelectorAll("[data-run]")) row.closest("tr").classList.toggle("chosen", runs.includes(Number(row.dataset.run)));
}

function pin(wanted) {
  pinned = String(pinned) === String(wanted) ? undefined : wanted;
  highlight();
}

const pointing = (element, wanted) => Object.assign(element, { onpointerenter: () => highlight(wanted), onpointerleave: () => highlight(), onclick: () => pin(wanted) });

page.arrange = () => {
  const entries = report.colourings[colourBy?.selectedIndex]?.map(({ colour, name, runs }) => pointing(timeline.swatch(colour, name), runs));
  document.getElementById("run-legend")?.replaceChildren(...entries);
  for (const pair of document.querySelectorAll("[data-choice]")) pair.hidden = pair.dataset.choice !== chooser.value;
  page.specs.forEach((chart, i) => chart.pairs && (page.holders[i].parentElement.hidden = !chart.pairs[chooser.value]));
};

page.draw = async (i) => {
  const chart = page.specs[i];
  if (!chart.kind) return embedded(i);
  if (chart.pairs) {
    const pair = chart.pairs[chooser.value];
    if (!pair) return;
    const rows = pair.series.map((n, side) => ({ members: [report.series[n]], colour: pair.colours[side], width: 1.8 }));
    const legend = rows.map((row) => timeline.swatch(row.colour, report.runs[row.members[0].run].name));
    (page.holders[i].previousElementSibling.textContent = pair.title), (chart.unit = pair.unit);
    return timeline.draw(i, rows, chooser.value, { legend, rules: pair.parted === null ? [] : [{ x: pair.parted, text: "they part" }] });
  }
  const colourOf = (run) => report.colourings[colourBy.selectedIndex].find(({ runs }) => runs.includes(run)).colour;
  const rows = chart.series.map((n) => report.series[n]).map((series) => ({ members: [series], colour: colourOf(series.run), width: report.runs[series.run].best ? 2.6 : undefined }));
  await timeline.draw(i, rows, colourBy.selectedIndex);
  highlight();
};

timeline.describe = (series) => [...report.runs[series.run].lines, series.key];
timeline.pointed = (chart, mark) => chart.pairs || highlight(mark?.tip.series.run);
timeline.clicked = (chart, mark) => chart.pairs || pin(mark?.tip.series.run);
for (const cell of document.querySelectorAll("[data-run]")) pointing(cell.closest("tr"), Number(cell.dataset.run));
colourBy?.addEventListener("change", () => page.redraw());
if (chooser) {
  page.state = () => chooser.value;
  page.restore = (value) => ((chooser.value = value), page.redraw());
  let before = chooser.value;
  chooser.addEventListener("focus", () => (before = chooser.value));
  chooser.addEventListener("change", () => (page.remember(before), page.restore((before = chooser.value))));
  page.follow = (link) => link.dataset.choose && page.restore(link.dataset.choose);
}
