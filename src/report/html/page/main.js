// Lays out the page. A part that has nothing to show is left out.

function themeButton() {
  const root = document.documentElement;
  const isDark = () => (root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches);
  return html("button.control", { "aria-label": "Switch between light and dark", click: () => (root.dataset.theme = isDark() ? "light" : "dark") }, "◐");
}

function subject(trace, job) {
  const steps = trace.step_count > 0 && `${trace.step_count} step${trace.step_count > 1 ? "s" : ""}`;
  return [job ? `${job.ranks.length} ranks` : fileName(trace.trace), trace.gpu, steps].filter(Boolean).join(" · ");
}

function layOut({ trace, job: all, focus, run, totals, step, labels, short_names: shortNames }) {
  trace.kernels.forEach((kernel, index) => (kernel.label = shortNames[index]));
  const job = all.ranks.length > 1 ? all : null;
  const answer = [opportunitiesSection(trace), waterfallSection(trace, labels)].filter(Boolean);
  const main = html("main",
    run && runSection(run),
    job && [
      verdictSection("job", "h1", job.findings, jobFigures(job)), ranksSection(job), collectivesSection(job), adviceSection(job),
      html("h2.divider", `In detail: ${rankName(job.ranks[focus])}`),
    ],
    verdictSection("verdict", job ? "h3" : "h1", trace.findings, traceFigures(trace)),
    answer.length > 0 && html("div.pair", answer),
    !job && [collectivesSection(all), adviceSection(all)],
    layersSection(trace, totals), rooflineSection(trace), timelineSection(step, totals), kernelsSection(trace),
    warningsSection([...all.warnings, ...trace.warnings]));
  const links = [...main.querySelectorAll("main > section:not(.verdict)")].map((each) =>
    html("a", { href: `#${each.id}` }, each.querySelector("h2").textContent));
  document.title = `${(job ?? trace).verdict}: ${subject(trace, job)} · mfuse`;
  document.body.append(
    html("header", html("span.brand", "mfuse"), html("span.subject.clip.faint", subject(trace, job)), html("nav", links), themeButton()), main);
}

layOut(JSON.parse(document.getElementById("report").textContent));
