// Before and after fusing, as `mfuse run --fuse` has measured them.

function runSection({ headline, coverage, table: [headings, ...rows], sentences: remarks, code }) {
  const line = ([label, ...cells]) => html("tr", html("th.left", { scope: "row" }, label), cells.map((cell) => html("td", cell)));
  return section("fusion", "Before and after", "Steps are timed without the profiler", html("div.fusion",
    html("div", html("p.bold", headline), sentences([...coverage, ...remarks]),
      code.length > 0 && html("p.outcome", "To make it permanent, import mfuse and write:", code.map((text) => html("code", text)))),
    headings && html("div.scroller", html("table", { "aria-label": "Before and after fusing" },
      html("thead", html("tr", headings.map((text) => html("th", { scope: "col" }, text)))), html("tbody", rows.map(line))))));
}
