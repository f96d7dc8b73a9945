"""Opens a page in Chromium with the network off.

with open_page(path) as tab:
    assert tab.problems == []
    assert min(tab.marks()) > 0
    tab.screenshot("page.png")
"""

import shutil
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from playwright.sync_api import Page, sync_playwright

_COUNT_MARKS = """() => page.holders.map((holder, i) => {
  const count = (mark) => mark.marktype === "group"
    ? mark.items.flatMap((group) => group.items ?? []).reduce((sum, inner) => sum + count(inner), 0)
    : mark.role === "mark" ? mark.items.length : 0;
  return holder.offsetParent && page.results[i] ? count(page.results[i].view.scenegraph().root) : 0;
})"""


@dataclass
class Tab:
    """`page` is Playwright's. `problems` lists console errors, exceptions, dialogs and attempts to fetch."""

    page: Page
    problems: list = field(default_factory=list)
    warnings: list = field(default_factory=list)

    def wait(self):
        """Until every chart is drawn."""
        self.page.wait_for_selector("body[data-ready]", state="attached", timeout=120_000)

    def marks(self):
        """For each chart, how many data marks it shows; axes and legends do not count."""
        return self.page.evaluate(_COUNT_MARKS)

    def titles(self):
        return self.page.locator("figure > h3, figure .tools h3").all_text_contents()

    def card(self, title):
        """The number of the first chart with this title."""
        return self.titles().index(title)

    def drawn(self, chart, dataset="lines"):
        """The rows that Vega holds for a chart against the step, each with the key and the value of its tooltip."""
        rows = (
            "page.results[i].view.data(name).map(({ tip, ...row }) => "
            "({ ...row, key: tip?.series.key, value: tip?.value }))"
        )
        return self.page.evaluate(f"([i, name]) => {rows}", [chart, dataset])

    def point(self, chart, x, y=None):
        """Move the pointer to where Vega's own scales put these values, and give the tooltip."""
        place = """([i, x, y]) => {
          const view = page.results[i].view, canvas = page.holders[i].querySelector("canvas"), pad = view.padding();
          const { top, bottom } = canvas.getBoundingClientRect();
          if (top < 120 || bottom > innerHeight) canvas.scrollIntoView({ block: "center" });
          const box = canvas.getBoundingClientRect();
          const across = Math.min(Math.max(view.scale("x")(x), 0.1), view.width() - 0.1);
          const found = [box.left + pad.left + across, box.top + pad.top + (y === null ? 20 : view.scale("y")(y))];
          return box.top === top ? found : new Promise((done) => setTimeout(done, 100, found));
        }"""
        self.page.mouse.move(*self.page.evaluate(place, [chart, x, y]))
        return self.page.inner_text("#tooltip")

    def text(self):
        return self.page.inner_text("body")

    def screenshot(self, path, full_page=True):
        self.page.screenshot(path=path, full_page=full_page)


@contextmanager
def open_page(path, width=1280, height=900, wait=True):
    """A `Tab` on the HTML file at `path`, once its charts are drawn."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        # No name resolves, so the browser's own background services stay in too.
        browser = playwright.chromium.launch(executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND"])
        tab = Tab(browser.new_context(offline=True, viewport={"width": width, "height": height}).new_page())
        kinds = {"error": tab.problems, "warning": tab.warnings}
        tab.page.on("console", lambda message: kinds.get(message.type, []).append(message.text))
        tab.page.on("pageerror", lambda error: tab.problems.append(str(error)))
        tab.page.on("dialog", lambda dialog: (tab.problems.append(f"dialog: {dialog.message}"), dialog.dismiss()))
        tab.page.on("request", lambda r: r.url.startswith(("file:", "data:")) or tab.problems.append(f"fetch: {r.url}"))
        try:
            tab.page.goto(Path(path).absolute().as_uri())
            if wait:
                tab.wait()
            yield tab
        finally:
            browser.close()
