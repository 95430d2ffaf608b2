// CPU use over the whole recording. Dragging across it chooses the time range.

import { data, forEachSample, isJvmShown, sampledNs, timeRange, wholeRange } from "./data.js";
import { button, byId, fill, legendItem, showTip } from "./dom.js";
import { moment } from "./format.js";
import { plotIn, timeAxis } from "./plot.js";
import { derived, state, update, watch } from "./state.js";
import { colour } from "./theme.js";

/** @import { Chart } from "./plot.js" */
/** @import { Interval } from "./state.js" */

const ROLES = ["application", "gc", "compiler", "vm"];
const LABELS = ["Application", "GC", "JIT", "Rest of the VM"];
const MOST_BARS = 240;
/** With fewer sample periods than this, a bar shows the sampler's rhythm rather than the load. */
const PERIODS_PER_BAR = 10;

const busyCores = derived(["jvm"], () => {
  const periodNs = Math.max(1, ...data.jvms.map((jvm) => jvm.samplePeriodNs));
  const periods = Math.max(PERIODS_PER_BAR, Math.ceil(data.durationNs / periodNs / MOST_BARS));
  const barNs = Math.min(data.durationNs, periods * periodNs);
  const count = Math.ceil(data.durationNs / barNs);
  const bars = Array.from({ length: count }, () => ROLES.map(() => 0));
  const { time, thread } = data.samples;
  /** @param {number} ns */
  const barAt = (ns) =>
    bars[Math.max(0, Math.min(count - 1, Math.floor((ns - data.firstNs) / barNs)))];
  /** @param {number} sample */
  const add = (sample) => {
    const role = ROLES.indexOf(data.threads[thread[sample]].role);
    barAt(time[sample])[role] += sampledNs(sample) / barNs;
  };
  forEachSample(add, wholeRange());
  return { bars, barNs, barAt };
});

/** @param {Chart} chart @param {number[][]} bars @param {number} barNs */
function paint(chart, bars, barNs) {
  const { ctx: pen, bbox } = chart;
  const x = (/** @type {number} */ ns) => Math.round(chart.valToPos(ns, "x", true));
  const y = (/** @type {number} */ cores) => chart.valToPos(cores, "y", true);
  bars.forEach((bar, index) => {
    const left = x(data.firstNs + index * barNs);
    let below = 0;
    bar.forEach((cores, role) => {
      pen.fillStyle = colour(ROLES[role]);
      const width = Math.max(1, x(data.firstNs + (index + 1) * barNs) - left - 1);
      pen.fillRect(left, y(below + cores), width, y(below) - y(below + cores));
      below += cores;
    });
  });
  pen.fillStyle = colour("pause");
  data.pauses.start.forEach((start, pause) => {
    const width = Math.max(1, x(start + data.pauses.span[pause]) - x(start));
    if (!isJvmShown(data.pauses.jvm[pause])) return;
    pen.fillRect(x(start), bbox.top, width, 3 * devicePixelRatio);
  });
  if (!state.range) return;
  const [from, to] = state.range.map(x);
  pen.fillStyle = colour("veil");
  pen.fillRect(bbox.left, bbox.top, from - bbox.left, bbox.height);
  pen.fillRect(to, bbox.top, bbox.width, bbox.height);
  pen.strokeStyle = colour("text");
  pen.strokeRect(from + 0.5, bbox.top + 0.5, to - from, bbox.height - 1);
}

/** @param {Interval | null} range */
export function chooseRange(range) {
  const clamp = (/** @type {number} */ ns) => Math.max(data.firstNs, Math.min(wholeRange()[1], ns));
  if (range && clamp(range[1]) - clamp(range[0]) < data.resolutionNs) return;
  update({ range: range && [clamp(range[0]), clamp(range[1])] });
}

function describeRange() {
  const [from, to] = timeRange();
  const [start, end] = [from, to].map((ns) => moment(ns, (to - from) / 100));
  const chip = button("chip", () => chooseRange(null), `${start} to ${end}  ✕`);
  chip.title = "Show the whole recording (Esc)";
  fill(byId("range"), state.range ? chip : "Drag to choose a time range");
}

export function mountOverview() {
  const roles = ROLES.map((role, index) => legendItem(role, LABELS[index]));
  fill(byId("overview-legend"), ...roles, legendItem("pause", "GC pause"));
  const show = plotIn(byId("overview"));
  watch(["jvm", "range", "dark"], () => {
    const { bars, barNs, barAt } = busyCores();
    const top = Math.max(1, ...bars.map((bar) => Math.ceil(bar.reduce((a, b) => a + b) - 0.15)));
    describeRange();
    show({
      x: timeAxis(wholeRange()),
      y: { range: [0, top * 1.2], ticks: [top], label: () => `${top} core${top > 1 ? "s" : ""}` },
      paint: (chart) => paint(chart, bars, barNs),
      select: chooseRange,
      hover: (ns, _y, event) => {
        const lines = barAt(ns).map((cores, role) => `${LABELS[role]}: ${cores.toFixed(2)} cores`);
        showTip(event, moment(ns, barNs), ...lines);
      },
    });
  });
}
