// Draws each spec into its card. A page's own script may replace page.draw, and call page.redraw.
// body[data-ready] is set whenever nothing is left to draw.
const page = {
  ...JSON.parse(document.getElementById("charts").textContent),
  holders: [...document.querySelectorAll(".chart")],
  results: [],
  drawing: 0,

  async embed(i, spec, options = {}) {
    page.results[i]?.finalize();
    const defaults = { mode: "vega-lite", actions: false, renderer: "svg", config: page.theme };
    page.results[i] = await vegaEmbed(page.holders[i], spec, { ...defaults, ...options });
  },

  draw: (i) => page.embed(i, page.specs[i]),

  async redraw() {
    const drawing = ++page.drawing;
    delete document.body.dataset.ready;
    for (const [i, holder] of page.holders.entries()) {
      try {
        await page.draw(i);
      } catch (error) {
        holder.textContent = `This chart could not be drawn: ${error.message}`;
        console.error(error);
      }
      await new Promise((resume) => setTimeout(resume)); // lets the reader scroll and type meanwhile
      if (drawing !== page.drawing) return;
    }
    document.body.dataset.ready = "true";
  },

  start() {
    // In a notebook's frame, following "#id" would load the notebook itself into the frame.
    document.addEventListener("click", (event) => {
      const link = event.target.closest?.('a[href^="#"]');
      const target = link && document.getElementById(link.getAttribute("href").slice(1));
      if (!target) return;
      event.preventDefault();
      document.querySelector(".target")?.classList.remove("target");
      target.classList.add("target");
      target.scrollIntoView();
    });
    page.redraw();
  },
};
