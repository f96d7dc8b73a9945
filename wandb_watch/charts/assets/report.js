// The report's controls: the filter, each chart's menus, the step of the grids, and the findings' links.
const filter = document.getElementById("filter"), noMatch = document.getElementById("no-match");
const membersOf = (group) => group.series.map((n) => report.series[n]);

// Any text that the name contains, where a number is matched whole; * stands for anything.
function wanted() {
  const pieces = filter.value.trim().split("*").map((piece) =>
    `${/^\d/.test(piece) ? "(?<!\\d)" : ""}${piece.replace(/[^\w]/g, "\\$&")}${/\d$/.test(piece) ? "(?!\\d)" : ""}`);
  const pattern = new RegExp(pieces.filter(Boolean).join(".*?"), "i");
  return (series) => pattern.test(series.site);
}

function menuOf(label, names, onchange) {
  const menu = make("select", { ariaLabel: label }, ...names.map((name) => make("option", {}, name)));
  menu.onchange = () => onchange(menu.selectedIndex);
  return menu;
}

function addTools(chart, i) {
  const card = page.holders[i].parentElement;
  const tools = make("div", { className: "tools" }, (chart.heading = card.querySelector("h3")));
  chart.title = chart.heading.textContent;
  card.prepend(tools);
  if (chart.explores) {
    const units = [...new Set(chart.groups.map((group) => group.unit))];
    chart.units = menuOf("Statistic", units, (n) => choose(chart, chart.groups.findIndex((group) => group.unit === units[n])));
    tools.append(chart.units);
  }
  if (chart.groups.length > 1) {
    tools.append((chart.menu = menuOf("What to show", chart.groups.map((group) => group.name), (n) => choose(chart, n))));
  } else if (!chart.overview || chart.evidence) {
    tools.append(make("span", { className: "note" }, chart.groups[0].name));
  }
}

function choose(chart, shown) {
  chart.shown = shown;
  page.redraw();
}

function linesOf(chart, members) {
  if (chart.evidence) {
    const rows = members.map((series, n) => ({ members: [series], colour: n ? "#b4bac4" : colours.failed, width: n ? 1.2 : 2.5 }));
    return [rows.reverse(), [timeline.swatch(colours.failed, members[0].key), ...(rows[1] ? [timeline.swatch("#b4bac4", "its peers")] : [])]];
  }
  const apart = chart.explores && members.length <= 64, rows = apart ? members.map((series) => ({ members: [series], name: series.key.replace(/^[^/]*\//, "") })) : rowsOf(members);
  rows.forEach((row, n) => (row.colour = chart.overview || !rows[1] ? colours.categories[n % 7] : colours.depths[Math.round((n * 63) / (rows.length - 1))]));
  const named = new Set(Array.from({ length: 6 }, (_, n) => rows[Math.round((n * (rows.length - 1)) / 5)]));
  return [rows, chart.overview && !rows[1] && chart.unit ? [] : [...named].map((row) => timeline.swatch(row.colour, row.name))];
}

// Which of a chart's groups is shown, or -1. If the filter leaves nothing of a panel's roles, its first chart turns to one that matches.
function shownIn(chart, keep) {
  const matches = (each, n) => each.overview || membersOf(each.groups[n]).some(keep);
  const siblings = page.specs.filter((other) => other.panel === chart.panel);
  if (matches(chart, chart.shown)) return chart.shown;
  if (siblings[0] !== chart || siblings.some((other) => matches(other, other.shown))) return -1;
  const alike = chart.groups.findIndex((group, n) => group.unit === chart.groups[chart.shown].unit && matches(chart, n));
  return alike < 0 ? chart.groups.findIndex((_, n) => matches(chart, n)) : alike;
}

page.arrange = () => {
  const keep = wanted();
  page.specs.forEach((chart, i) => (page.holders[i].parentElement.hidden = (chart.now = shownIn(chart, keep)) < 0));
  for (const section of document.querySelectorAll("section")) {
    section.hidden = !section.querySelector(".items > :not([hidden])");
    document.querySelector(`nav a[href="#${section.id}"]`).classList.toggle("faint", section.hidden);
  }
  noMatch.hidden = !filter.value || page.specs.some((chart) => !chart.overview && chart.now >= 0);
};

// A link to a section that the filter hides lifts the filter.
page.reveal = (target) => target.hidden && ((filter.value = ""), page.redraw());

page.draw = (i) => {
  const chart = page.specs[i], group = chart.groups[chart.now];
  if (!group) return;
  const keep = chart.overview ? () => true : wanted(), members = membersOf(group).filter(keep);
  if (chart.units) Object.assign(chart, { unit: (chart.units.value = group.unit), log: group.log, worst: group.worst });
  chart.groups.forEach((each, n) => chart.menu && Object.assign(chart.menu.options[n], { hidden: each.unit !== group.unit, disabled: !membersOf(each).some(keep) }));
  if (chart.menu) chart.menu.selectedIndex = chart.now;
  if (page.specs.some((other) => other !== chart && other.title === chart.title)) chart.heading.textContent = `${chart.title} of ${group.name}`;
  if (chart.evidence) document.querySelectorAll(".finding").forEach((card, n) => card.classList.toggle("chosen", n === chart.now));
  const [rows, legend] = chart.kind === "lines" ? linesOf(chart, members) : [rowsOf(members), []];
  const marked = report.marked.filter((rule) => rule.serious || chart.unit === "watch/grad_norm");
  const rules = chart.evidence ? [group.rule] : chart.overview && !chart.ownSteps ? marked : [];
  return timeline.draw(i, rows, [chart.now, members.length, members[0].key, members.at(-1).key, chart.overview || filter.value], { rules, legend });
};

// The grids open on the last step at which every head is finite: after a NaN they say nothing.
function addSlider(grid) {
  const spans = spansOf(membersOf(grid.groups[grid.shown]), [-Infinity, Infinity]);
  const sliders = page.specs.filter((chart) => chart.kind === "heads").map((chart) => {
    const slider = make("input", { type: "range", min: 0, max: spans.length - 1, ariaLabel: "The step of all grids" });
    slider.oninput = () => (move(Number(slider.value)), page.redraw());
    chart.heading.after(slider);
    return slider;
  });
  const move = (n) => ((timeline.step = spans[n].first), sliders.forEach((slider) => (slider.value = n)));
  move((spans.findLastIndex((span) => span.holds === FINITE) + spans.length) % spans.length);
  timeline.clicked = (chart, mark) => {
    if (!mark || chart.kind === "heads" || chart.ownSteps) return;
    move(Math.max(spans.findLastIndex((span) => span.first <= (mark.at ?? mark.x)), 0)), page.redraw();
  };
}

page.specs.forEach(addTools);
const firstGrid = page.specs.find((chart) => chart.kind === "heads");
if (firstGrid) addSlider(firstGrid);
timeline.pointed = (chart, mark) => chart.rows.length > 3 && timeline.embolden(chart, mark?.row, (row) => row === chart.rows[mark.row]);
filter.addEventListener("input", () => page.redraw(150));
for (const link of document.querySelectorAll("[data-finding]")) {
  link.addEventListener("click", () => (timeline.zoom(null), choose(page.specs[0], Number(link.dataset.finding))));
}
