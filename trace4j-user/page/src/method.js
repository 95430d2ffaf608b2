// The tab of the chosen method.

import { callPaths } from "./callers.js";
import { chosenCalls } from "./calls.js";
import { DOT_COLOURS, dotColour, histogram, scatter } from "./charts.js";
import { TIERS, data, isJvmShown } from "./data.js";
import { button, byId, element, figure, fill, legendItem } from "./dom.js";
import { amount, counted, parameters, percent, splitName } from "./format.js";
import { costliestCalls, hotLines } from "./paths.js";
import { plotIn } from "./plot.js";
import { isTight } from "./ranges.js";
import { isPartlyInlined, isUnresolved, perCall, rowOf } from "./ranking.js";
import { NONE, SCOPE, state, update, watch } from "./state.js";
import { findingCard, findingsOf } from "./summary.js";

/** @import { Row } from "./ranking.js" */
/** @import { Key } from "./state.js" */

/** Why a method's figures need care. @param {Row} row @returns {string[]} */
export function methodCaveats(row) {
  const resolution = amount(data.resolutionNs, "ns");
  const all = [
    isUnresolved(row) &&
      `Most calls are under ${resolution}, too short to tell from the probe's scatter.`,
    row.bounds &&
      !isTight(row.bounds.calls) &&
      "Its count is not known to a factor of two. Record for longer to narrow that.",
    row.bounds &&
      !row.bounds.p99 &&
      "A mean or percentile is left out (–) where too few independent calls were timed.",
    row.unmounted > 0 &&
      `${counted(row.unmounted, "call")} waited on a virtual thread, and could not be timed to the end.`,
    row.timed > 0 &&
      isPartlyInlined(row) &&
      `For ${percent(row.inlinedNs / row.totalNs)} of its CPU time it is inlined, and those calls are not counted.`,
    row.selfShare >= 0.1 &&
      data.jvms.some(({ jdk }, jvm) => isJvmShown(jvm) && parseInt(jdk) < 21) &&
      "Before JDK 21, its own time may include that of methods inlined into it.",
    row.withoutPath > 0 && `${counted(row.withoutPath, "fast call")} without a call path.`,
    row.slowed > 0 && `Measuring may have slowed ${counted(row.slowed, "call")}.`,
    row.unfinished > 0 &&
      `${counted(row.unfinished, "unfinished call")} left out of the statistics.`,
  ];
  return all.filter((text) => typeof text === "string");
}

/** @param {Row} row */
function figures(row) {
  const timed = [
    figure("Calls", perCall(row, "calls"), "Estimated from the weights of the timed calls"),
    figure("Timed", row.timed.toLocaleString("en")),
    figure("Mean", perCall(row, "mean")),
    figure("p50", perCall(row, "p50")),
    figure("p99", perCall(row, "p99")),
    figure("Max", perCall(row, "max")),
    figure("CoV", perCall(row, "cov"), "The standard deviation over the mean"),
  ];
  return element(
    "dl",
    "figures",
    figure(
      "CPU, in all",
      percent(row.totalShare),
      "Its share of the application's CPU time, with its callees",
    ),
    figure(
      "CPU, itself",
      percent(row.selfShare),
      "Its share of the application's CPU time, without its callees",
    ),
    ...(row.timed ? timed : []),
  );
}

/** @param {Row} row */
function drawHead(row) {
  const { name, descriptor } = data.methods[row.method];
  const { prefix, short } = splitName(name);
  const [before, after] = [prefix, parameters(descriptor)].map((text) => element("span", "", text));
  const notes = methodCaveats(row).join(" ");
  fill(
    byId("method-head"),
    element("h2", "", before, short, after),
    descriptor && figures(row),
    element("div", "findings", ...findingsOf(row.method).map(findingCard)),
    notes && element("p", "caveat", notes),
  );
}

/** @param {Row} row */
function whyUntimed(row) {
  if (!data.methods[row.method].descriptor) return "It is no Java method, so it is only sampled.";
  if (row.unfinished) return "None of its timed calls finished.";
  if (row.inlinedNs > row.totalNs / 2)
    return "It is mostly inlined, so it has no calls of its own to time.";
  if (data.calls.method.includes(row.method))
    return "No timed call matches the JVM, range and measure.";
  return "None of its calls was timed. trace4j record --method times one by name.";
}

function drawBand() {
  const { unit, label } = data.metrics[state.metric];
  const limits = state.band?.map((value) => amount(Math.max(0, value), unit)).join(" to ");
  fill(byId("histogram-title"), `${label} per call`);
  fill(
    byId("band"),
    limits ? button("chip", () => update({ band: null }), `${limits}  ✕`) : "Drag to pick calls",
  );
}

/** @param {Uint32Array} calls */
function drawLegend(calls) {
  const used = DOT_COLOURS.map(() => false);
  for (let at = 0; at < calls.length; at++) used[dotColour(calls[at])] = true;
  const items = DOT_COLOURS.map(
    (name, index) => used[index] && legendItem(name, TIERS[index] ?? "in doubt"),
  );
  fill(byId("scatter-legend"), ...items);
}

export function mountMethod() {
  const [showHistogram, showScatter] = ["histogram", "scatter"].map((id) => plotIn(byId(id)));
  /** @param {Key[]} keys @param {(row: Row, calls: Uint32Array) => void} draw */
  const follow = (keys, draw) => {
    const drawIfChosen = () => state.method !== NONE && draw(rowOf(state.method), chosenCalls());
    watch([...SCOPE, "metric", "method", ...keys], drawIfChosen, "method");
  };
  watch(
    ["method", "jvm"],
    () => {
      byId("tab-method").scrollTop = 0;
      byId("method-body").hidden = state.method === NONE;
      if (state.method === NONE) fill(byId("method-head"), "There are no samples and no calls.");
    },
    "method",
  );
  follow([], (row, calls) => {
    drawHead(row);
    drawLegend(calls);
    fill(byId("lines"), ...hotLines());
  });
  follow(["band", "dark"], (row, calls) => {
    drawBand();
    byId("charts").hidden = !calls.length;
    byId("untimed").textContent = calls.length ? "" : whyUntimed(row);
    showHistogram(row.timed ? histogram(calls, row) : whyUntimed(row));
  });
  follow(["band", "dark", "call"], (_row, calls) =>
    showScatter(calls.length ? scatter(calls) : ""),
  );
  follow(["band"], (row) => {
    fill(byId("paths"), ...callPaths(row));
    fill(byId("extremes"), ...costliestCalls());
  });
  follow(["band", "call"], () => {
    for (const line of byId("extremes").querySelectorAll("button")) {
      line.ariaCurrent = `${line.dataset.call === `${state.call}`}`;
    }
  });
}
