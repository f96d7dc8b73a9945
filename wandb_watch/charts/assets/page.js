// Draws each spec into its card. A page's own script may replace the functions that come first, and call page.redraw.
// body[data-ready] is set whenever nothing is left to draw.
const page = {
  ...JSON.parse(document.getElementById("charts").textContent),
  holders: [...document.querySelectorAll(".chart")],
  results: [],
  drawing: 0,

  arrange() {}, // before any chart is drawn
  reveal(target) {}, // before a link leads there
  follow(link) {},
  state() {}, // what the Back button is to restore
  restore(state) {},

  async draw(i) {
    const options = { mode: "vega-lite", actions: false, renderer: "svg", config: page.theme };
    page.results[i] ??= await vegaEmbed(page.holders[i], page.specs[i], options);
  },

  // The charts nearest to the window come first.
  async redraw(delay = 0) {
    const drawing = ++page.drawing, pause = (time) => new Promise((resume) => setTimeout(resume, time));
    delete document.body.dataset.ready;
    if (delay) await pause(delay);
    if (drawing !== page.drawing) return;
    page.arrange();
    page.fitTables();
    const distances = page.holders.map((holder) => Math.abs(holder.getBoundingClientRect().top - innerHeight / 3));
    for (const i of [...distances.keys()].sort((a, b) => distances[a] - distances[b])) {
      try {
        await page.draw(i);
      } catch (error) {
        page.holders[i].textContent = `This chart could not be drawn: ${error.message}`;
        console.error(error);
      }
      await pause(0); // lets the reader scroll and type meanwhile
      if (drawing !== page.drawing) return;
    }
    document.body.dataset.ready = "true";
  },

  // A table that is too wide for its card puts each row's cells under each other's labels.
  fitTables() {
    for (const card of document.querySelectorAll(".table")) {
      card.classList.remove("stacked");
      if (card.scrollWidth <= card.clientWidth) continue;
      const names = [...card.querySelectorAll("th")].map((cell) => cell.textContent);
      for (const cell of card.querySelectorAll("td")) cell.dataset.name = names[cell.cellIndex];
      card.classList.add("stacked");
    }
  },

  // A notebook's frame has no history of its own.
  remember(state = page.state()) {
    if (window !== top) return;
    history.replaceState({ state }, "");
    history.pushState(null, "");
    queueMicrotask(() => history.replaceState({ state: page.state() }, ""));
  },

  start() {
    // In a notebook's frame, following "#id" would load the notebook itself into the frame.
    document.addEventListener("click", (event) => {
      const link = event.target.closest?.('a[href^="#"]');
      const target = link && document.getElementById(link.getAttribute("href").slice(1));
      if (!target) return;
      event.preventDefault();
      page.remember(), page.follow(link), page.reveal(target);
      document.querySelector(".target")?.classList.remove("target");
      target.classList.add("target");
      document.documentElement.style.scrollPaddingTop = `${document.querySelector("nav").offsetHeight + 8}px`;
      target.scrollIntoView();
    });
    addEventListener("popstate", (event) => event.state && page.restore(event.state.state));
    addEventListener("resize", () => page.redraw(100));
    page.redraw();
  },
};
