// The answer: the verdict, what to fuse, and where the step goes.

const estimateTag = () => tag("estimate", "grey", "Predicted or derived, not measured");

function smallerFinding(finding) {
  return html("details", html("summary", finding.summary),
    [finding.evidence, finding.fix].filter(Boolean).map((text) => html("p", text)));
}

function verdictSection(id, heading, [first, ...others], figures) {
  const place = [first.layer, first.source].filter(Boolean).map((text) => [html("code", shortened(text, 160)), " "]);
  const reasons = [
    ["Evidence", first.evidence],
    ["Fix", first.fix],
    ["Where", place.length > 0 && place],
    ["Also", others.length > 0 && others.map(smallerFinding)],
  ].filter(([, content]) => content);
  return html("section.verdict", { id, "aria-label": "Verdict" },
    html("div", tag(first.verdict, hueOf(first.verdict)), html(`${heading}.headline`, first.summary),
      html("dl.reasons", reasons.map(([term, content]) => [html("dt", term), html("dd", content)]))),
    figures && html("div.figures", figures));
}

const headlineFigures = ({ mfu, step_us }, stepLabel) => html("div.totals",
  html("div", note("MFU"), html("b", percent(mfu, 1))), html("div", note(stepLabel), html("b", time(step_us))));

function traceFigures(trace) {
  if (!known(trace.step_us)) return null;
  const reading = (label, ratio, hue) => known(ratio) && gauge(html("span", label), percent(ratio), [hue, 0, ratio]);
  return [
    headlineFigures(trace, trace.step_count > 0 ? "Step" : "Whole trace"),
    reading("GPU utilization", trace.gpu_utilization, "grey"),
    known(trace.sm_active)
      ? reading("SMs active", trace.sm_active, "blue")
      : reading(["SM efficiency ", estimateTag()], trace.sm_efficiency_estimated, "blue.estimate"),
    reading("DRAM active", trace.dram_active, "red"),
    reading("Tensor cores active", trace.tensor_active, "green"),
    !known(trace.sm_active) && note("This trace has no hardware counters. ", html("code", "mfuse.profile"), " records them."),
  ];
}

function opportunitiesSection(trace) {
  if (trace.opportunities.length === 0) return null;
  const longest = largest(trace.opportunities.map((each) => each.time_us));
  const item = (each, index) => {
    const left = (each.time_us - each.kernel_saving_us) / longest;
    const origin = [each.layer, each.source].filter(Boolean).join(" · ");
    return html("li",
      html("span.place", `${index + 1}`),
      html("div",
        clipped([html("b.bold", each.kind), " ", each.layer !== each.kind && html("code.faint", layerEnding(each.layer, 36))], origin),
        html("p.note.chain", clipped(each.chain.join(" → ")), html("span.bold", `⇒ ${each.fused_op}`))),
      html("div.saving", { title: `${count(each.count)} kernels take ${time(each.time_us)} now` },
        html("b.bold.tinted.green", `−${time(each.saving_us)}`),
        bar(["grey", 0, left], ["green.estimate", left, each.time_us / longest])));
  };
  const mfus = known(trace.predicted_mfu) ? `, MFU ${percent(trace.mfu, 1)} → ${percent(trace.predicted_mfu, 1)}` : "";
  return section("opportunities", ["What to fuse ", estimateTag()], "Predicted saving per step, largest first", [
    html("ol.opportunities", trace.opportunities.map(item)),
    known(trace.predicted_step_us) && html("p.outcome", "Predicted after all of them: ",
      html("b.bold", `${time(trace.step_us)} → ${time(trace.predicted_step_us)}${mfus}`)),
    known(trace.fp8_saving_us) && html("p.note", `FP8, which changes the maths, could save ${time(trace.fp8_saving_us)} more.`),
  ]);
}

function waterfallSection(trace, labels) {
  if (trace.waterfall.length === 0) return null;
  // A stage can be negative, and the next then starts above where the last ended.
  let level = 1;
  const stages = trace.waterfall.map((stage) => ({ ...stage, from: level, to: (level -= stage.share) }));
  const top = largest(stages.map((stage) => stage.from));
  const line = (label, hue, from, to, us, share, isTotal) => html(isTotal ? "tr.bold" : "tr",
    html("th", { scope: "row" }, label, note(time(us))),
    html("td", { style: `--level:${Math.max(to, 0) / top}` }, bar([hue, Math.min(from, to) / top, Math.max(from, to) / top])),
    html("td", percent(share, 1)));
  const subtitle = known(trace.mfu) ? "From 100% of peak down to the MFU" : "The MFU is unknown, so the GEMMs' time is not split";
  return section("waterfall", "Where the step goes", subtitle, html("table.waterfall", html("tbody",
    line("whole step", "grey", 0, 1, trace.step_us, 1, true),
    stages.map(({ cause, from, to, time_us, share }) =>
      line(cause === "model-flops" ? "MFU" : labels[cause], hueOf(cause), from, to, time_us, share, cause === "model-flops")))));
}

function warningsSection(warnings) {
  return warnings.length > 0 && section("notes", "Notes", "What was repaired, what is unknown, and what may mislead", sentences(warnings));
}
