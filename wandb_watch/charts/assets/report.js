// The report's controls: the filter, each chart's menu and slider, and the findings' links.
// Here page.specs describes charts, and specs.js makes the Vega-Lite for what is chosen.
const filter = document.getElementById("filter");
const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
const noMatch = make("p", { hidden: true, textContent: "No layer has that in its name." });
document.querySelector("main").prepend(noMatch);

// Any text that the name contains; * stands for anything.
function wanted() {
  const pieces = filter.value.trim().toLowerCase().split("*");
  return (series) => {
    const name = series.site.toLowerCase();
    let at = 0;
    return pieces.every((piece) => (at = name.indexOf(piece, at)) >= 0 && ((at += piece.length), true));
  };
}

function addTools(chart, i) {
  const card = page.holders[i].parentElement;
  const tools = make("div", { className: "tools" });
  tools.append(...card.querySelectorAll("h3"));
  card.prepend(tools);
  page.holders[i].after((chart.note = make("p", { className: "note" })));
  if (chart.kind === "heads") {
    const axis = report.axes[report.series[chart.groups[0].series[0]].axis];
    // It opens on the last step at which every head is finite: after a NaN the grid says nothing.
    const spans = spansOf(chart.groups[chart.shown].series.map((n) => report.series[n]));
    chart.at = (spans.findLastIndex((span) => span.holds === FINITE) + spans.length) % spans.length;
    const slider = make("input", { type: "range", min: 0, max: spans.length - 1, value: chart.at });
    const text = make("span"), label = make("label");
    const show = () => (text.textContent = `step ${stepText({ first: axis.first[chart.at], last: axis.last[chart.at] })}`);
    slider.oninput = () => ((chart.at = Number(slider.value)), show(), page.redraw());
    label.append(text, slider), tools.append(label), show();
  }
  if (chart.groups.length > 1) {
    chart.menu = make("select", { ariaLabel: "What to show", onchange: () => choose(chart, chart.menu.selectedIndex) });
    chart.menu.append(...chart.groups.map((group) => make("option", { textContent: group.name })));
    tools.append(chart.menu);
  } else if (chart.kind !== "heads" && (!chart.overview || chart.kind === "evidence")) {
    tools.append(make("span", { className: "note", textContent: chart.groups[0].name }));
  }
}

function choose(chart, shown) {
  chart.shown = shown;
  page.redraw();
}

page.draw = async (i) => {
  const chart = page.specs[i], card = page.holders[i].parentElement;
  const keep = chart.overview ? () => true : wanted();
  const matching = chart.groups.map((group) => group.series.map((n) => report.series[n]).filter(keep));
  // If the filter leaves nothing of a panel's roles, its first chart switches to a role that does match.
  const siblings = page.specs.filter((other) => other.panel === chart.panel);
  const switches = !chart.overview && siblings[0] === chart && !siblings.some((other) => matching[other.shown].length);
  const shown = switches ? matching.findIndex((members) => members.length) : chart.shown;
  const members = matching[shown] ?? [];
  card.hidden = !members.length;
  const section = card.closest("section");
  section.hidden = !section.querySelector(".items > :not([hidden])");
  noMatch.hidden = !filter.value || page.specs.some((each, n) => !each.overview && !page.holders[n].parentElement.hidden);
  if (card.hidden) return;
  if (chart.menu) {
    chart.menu.selectedIndex = shown;
    matching.forEach((each, n) => (chart.menu.options[n].disabled = !each.length));
  }
  if (chart.kind === "evidence") {
    document.querySelectorAll(".finding").forEach((finding, n) => finding.classList.toggle("chosen", n === shown));
  }
  const state = [shown, chart.at, ...members.map((series) => series.key)].join();
  if (state === chart.drawn) return;
  chart.drawn = state;
  const { spec, marks, bad, notes = [] } = drawers[chart.kind](chart, chart.groups[shown], members);
  chart.note.textContent = [bad && "A red × marks NaN or infinity.", ...notes].filter(Boolean).join(" ");
  if (spec.layer.length) await page.embed(i, spec, { renderer: marks > 1500 ? "canvas" : "svg" });
  else page.holders[i].replaceChildren();
};

page.specs.forEach(addTools);
let typing;
filter.addEventListener("input", () => {
  delete document.body.dataset.ready;
  page.drawing++;
  clearTimeout(typing);
  typing = setTimeout(page.redraw, 150);
});
for (const link of document.querySelectorAll("[data-finding]")) {
  link.addEventListener("click", () => choose(page.specs[0], Number(link.dataset.finding)));
}
