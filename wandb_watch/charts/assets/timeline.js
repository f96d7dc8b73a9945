// Drawing charts against the step, and what they share: one range of steps, one cursor and one tooltip.
const make = (tag, properties, ...children) => {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
};
const PADDING = report.template.padding, DATASETS = ["cells", "rules", "lines", "bold", "points"];
const ends = extent([...report.axes.flatMap((axis) => [axis.first[0], axis.last.at(-1)]), ...report.series.flatMap((series) => series.steps ?? [])]);

const timeline = {
  whole: ends[0] < ends[1] ? ends : ends[0] === ends[1] ? [ends[0] - 1, ends[0] + 1] : [0, 1],
  range: null,
  step: 0, // of the grids of heads
  tooltip: document.body.appendChild(make("div", { id: "tooltip", hidden: true })),
  describe: (series) => [series.key], // the lines of a tooltip above its step and value
  pointed(chart, mark) {},
  clicked(chart, mark) {},

  // `extras` gives the rules, and the entries of the legend. It is not drawn again while `state` stays the same.
  async draw(i, rows, state, { rules = [], legend = [] } = {}) {
    const chart = page.specs[i], holder = page.holders[i], width = holder.clientWidth - PADDING.left - PADDING.right;
    const range = chart.ownSteps ? timeline.ownRange(rows) : timeline.range ?? timeline.whole;
    state = [state, width, chart.kind === "heads" ? timeline.step : range].join();
    if (state === chart.state || width <= 0) return;
    chart.state = state;
    const drawn = drawers[chart.kind](chart, rows, range, timeline.step), across = drawn.across ?? range;
    Object.assign(chart, { drawn, across, width, rows });
    drawn.data.rules = timeline.labelled(rules.filter((rule) => across[0] <= rule.x && rule.x <= across[1]), across, width);
    const view = (await (chart.built ??= timeline.build(chart, i))).view;
    if (chart.drawn !== drawn) return;
    view.width(width).height(drawn.height);
    for (const [name, value] of Object.entries({ across, up: drawn.up, ticks: drawn.ticks, labels: drawn.labels, grid: drawn.grid ?? 1, faded: false })) view.signal(name, value);
    for (const name of DATASETS) view.data(name, drawn.data[name] ?? []);
    chart.bold = undefined;
    const shades = drawn.ramp ? [make("span", {}, `${drawn.ramp[0]} `, make("i", { className: "ramp", style: `background:linear-gradient(to right,${colours.ramp})` }), ` ${drawn.ramp[1]}`)] : [];
    chart.legend.replaceChildren(make("b", {}, chart.unit ?? ""), ...shades, ...legend);
    const thin = drawn.widest > 0 && `Thinned: a mark holds the extremes of up to ${drawn.widest + 1} steps.`;
    chart.note.textContent = [drawn.broken && "A × marks NaN or infinity.", thin, ...(drawn.notes ?? [])].filter(Boolean).join(" ");
    await view.runAsync();
  },

  ownRange: (rows) => extent(rows.flatMap(({ members: [series] }) => [report.axes[series.axis].first[0], report.axes[series.axis].last.at(-1)])),

  // A label that would run into the one before is left out.
  labelled(rules, [from, to], width) {
    let free = -Infinity;
    return rules.sort((a, b) => a.x - b.x).map((rule) => {
      const at = ((rule.x - from) / (to - from)) * width, size = 5.6 * rule.text.length, right = at + size > width;
      const fits = at - size * right > free;
      if (fits) free = at + size * !right + 6;
      return { ...rule, align: right ? "right" : "left", text: fits ? rule.text : "" };
    });
  },

  swatch: (colour, text) => make("span", {}, make("i", { style: `background:${colour}` }), ` ${text}`),

  async build(chart, i) {
    const holder = page.holders[i], options = { actions: false, tooltip: false, hover: false, renderer: "canvas", config: page.theme };
    const mode = timeline.compiled ? "vega" : "vega-lite";
    const { view, vgSpec } = (page.results[i] = await vegaEmbed(holder, timeline.compiled ?? report.template, { ...options, mode }));
    timeline.compiled = vgSpec;
    const [cursor, ring, brush] = ["cursor", "ring", "brush"].map((className) => make("div", { className, hidden: true }));
    const inset = `${PADDING.top}px ${PADDING.right}px ${PADDING.bottom}px ${PADDING.left}px`;
    Object.assign(chart, { view, cursor, ring, brush, legend: make("p", { className: "legend" }), note: make("p", { className: "note" }) });
    holder.append((chart.area = make("div", { className: "area", style: `inset:${inset}` }, cursor, brush, ring)));
    holder.after(chart.legend, chart.note);
    timeline.listen(chart);
    return { view };
  },

  pixels(chart, x, y) {
    const { across: [from, to], drawn: { up: [low, high], height }, width } = chart;
    return [((x - from) / (to - from)) * width, ((high - y) / (high - low)) * height];
  },

  // The cell under the pointer; or of the points at the nearest step, the nearest.
  nearest(chart, px, py) {
    const { cells, lines = [], points } = chart.drawn.data, at = (x, y) => timeline.pixels(chart, x, y);
    if (cells) return cells.find((cell) => { const [a, b] = [at(cell.x, cell.y), at(cell.x2, cell.y2)]; return a[0] - 1 <= px && px <= b[0] + 1 && b[1] - 1 <= py && py <= a[1] + 1; });
    const best = new Map();
    for (const mark of [...lines, ...points.filter((point) => point.shape !== "circle")]) {
      const [x, y] = at(mark.x, mark.y), own = { mark, dx: Math.abs(x - px), dy: Math.abs(y - py) }, key = `${mark.row} ${Boolean(mark.shape)}`;
      const other = best.get(key), ties = other && Math.abs(own.dx - other.dx) < 0.01;
      if (x >= -0.5 && x <= chart.width + 0.5 && (!other || (ties ? own.dy < other.dy : own.dx < other.dx))) best.set(key, own);
    }
    return [...best.values()].sort((a, b) => Math.hypot(a.dx, a.dy) - Math.hypot(b.dx, b.dy))[0]?.mark;
  },

  point(chart, mark, event) {
    const step = chart.kind === "heads" || chart.ownSteps ? undefined : mark?.at ?? mark?.x;
    for (const each of page.specs.filter((each) => each.cursor)) {
      const [x] = timeline.pixels(each, step, 0);
      each.cursor.hidden = each.kind === "heads" || each.ownSteps || !(x >= -0.5 && x <= each.width + 0.5);
      each.cursor.style.left = `${x}px`;
    }
    timeline.tooltip.hidden = chart.ring.hidden = !mark;
    timeline.pointed(chart, mark);
    if (!mark) return;
    const [x, y] = timeline.pixels(chart, mark.at ?? mark.middle ?? mark.x, (mark.y + (mark.y2 ?? mark.y)) / 2), { tip } = mark;
    Object.assign(chart.ring.style, { left: `${x}px`, top: `${y}px` });
    timeline.tooltip.replaceChildren(...timeline.describe(tip.series).map((text) => make("div", {}, text)), make("b", {}, `${tip.step}: ${tip.value}`));
    const { offsetWidth: wide, offsetHeight: tall } = timeline.tooltip;
    Object.assign(timeline.tooltip.style, {
      left: `${Math.max(event.clientX + (event.clientX + wide + 30 < innerWidth ? 14 : -14 - wide), 0)}px`,
      top: `${event.clientY + (event.clientY + tall + 20 < innerHeight ? 14 : -14 - tall)}px`,
    });
  },

  // Draw the lines of the rows that `wanted` accepts on top, and fade the rest; `name` says which those are.
  embolden(chart, name, wanted) {
    if (!chart.view || !chart.drawn.data.lines || chart.bold === name) return;
    const own = name === undefined ? [] : chart.drawn.data.lines.filter((mark) => wanted(chart.rows[mark.row]));
    chart.bold = name;
    chart.view.data("bold", own.map(({ x, y, line, colour }) => ({ x, y, line, colour, width: 2.6 }))).signal("faded", own.length > 0).runAsync();
  },

  zoom(range) {
    const [from, to] = range ? [Math.max(range[0], timeline.whole[0]), Math.min(range[1], timeline.whole[1])] : timeline.whole;
    if (to - from < 2 && range) return;
    timeline.range = from > timeline.whole[0] || to < timeline.whole[1] ? [from, to] : null;
    document.getElementById("all-steps").hidden = !timeline.range;
    document.getElementById("range").textContent = timeline.range ? `Steps ${Math.ceil(from)} to ${Math.floor(to)}` : "Drag across a chart to zoom.";
    page.redraw();
  },

  listen(chart) {
    const { area, brush } = chart, zooms = chart.kind !== "heads" && !chart.ownSteps;
    const place = (event) => { const box = area.getBoundingClientRect(); return [event.clientX - box.left, event.clientY - box.top]; };
    const stepAt = (px) => chart.across[0] + (px / chart.width) * (chart.across[1] - chart.across[0]);
    let start = null;
    area.onpointerdown = (event) => event.button || (([start] = place(event)), area.setPointerCapture(event.pointerId));
    area.onpointerleave = area.onpointercancel = () => ((start = null), (brush.hidden = true), timeline.point(chart));
    area.ondblclick = () => timeline.zoom(null);
    area.onpointermove = (event) => {
      const [x, y] = place(event), inside = Math.min(Math.max(x, 0), chart.width);
      brush.hidden = start === null || !zooms;
      Object.assign(brush.style, { left: `${Math.min(start, inside)}px`, width: `${Math.abs(inside - start)}px` });
      timeline.point(chart, timeline.nearest(chart, x, y), event);
    };
    area.onpointerup = (event) => {
      const [x, y] = place(event), from = start;
      (start = null), (brush.hidden = true);
      if (from === null) return;
      if (Math.abs(x - from) < 5) timeline.clicked(chart, timeline.nearest(chart, x, y));
      else if (zooms) timeline.point(chart), timeline.zoom(extent([from, x].map(stepAt)));
    };
    // A wheel that is scrolling the page goes on doing so, as does one that has nothing to zoom out of.
    area.addEventListener("wheel", (event) => {
      if (!zooms || !event.deltaY || (!event.ctrlKey && (event.timeStamp - timeline.scrolled < 400 || (event.deltaY > 0 && !timeline.range)))) return;
      event.preventDefault();
      const at = stepAt(place(event)[0]), factor = event.deltaY > 0 ? 1.25 : 0.8;
      timeline.point(chart), timeline.zoom((timeline.range ?? timeline.whole).map((end) => at + (end - at) * factor));
    }, { passive: false });
  },
};

addEventListener("scroll", (event) => ((timeline.scrolled = event.timeStamp), (timeline.tooltip.hidden = true)));
document.getElementById("all-steps").onclick = () => timeline.zoom(null);
