// Each method's figures for the chosen JVM, time and metric. They are those of `trace4j report`
// (src/analysis/report), worked out again here because the reader changes the choice.

import { boundsOf, wholeBounds } from "./bounds.js";
import { callMask, partOf, sortedCalls } from "./calls.js";
import {
  INLINED,
  STUB,
  UNFINISHED,
  data,
  forEachSample,
  sampledNs,
  sampledStacks,
} from "./data.js";
import { amount } from "./format.js";
import { nearest, showCount, showTotal, showValue, showWithin } from "./ranges.js";
import { NONE, SCOPE, derived, state } from "./state.js";

/** @import { Bounds } from "./data.js" */
/** @import { Interval } from "./state.js" */

export const GAIN_MEANING = "its own cost, or what its slow calls cost beyond the median";

/** So few calls may be chance: they count only as much as the next. */
const OUTLIERS = 3;

const OFF_CPU = 2;

/** @param {number} method */
function newRow(method) {
  const sampled = {
    selfNs: 0,
    totalNs: 0,
    inlinedNs: 0,
    recursiveNs: 0,
    selfShare: 0,
    totalShare: 0,
  };
  const counts = {
    timed: 0,
    weight: 0,
    calls: 0,
    unresolved: 0,
    unfinished: 0,
    slowed: 0,
    unmounted: 0,
    withoutPath: 0,
    wallNs: 0,
    offCpuNs: 0,
  };
  const values = { sum: 0, aboveMedian: 0, mean: 0, p50: 0, p99: 0, max: 0, cov: 0 };
  const bounds = /** @type {Bounds | null} */ (null);
  const gainInterval = /** @type {Interval | null} */ (null);
  return { method, gain: 0, gainInterval, bounds, ...sampled, ...counts, ...values };
}

/** @typedef {ReturnType<typeof newRow>} Row */

/** @param {Row[]} rows */
function addSamples(rows) {
  const { parent, method, kind } = data.frames;
  const hasJava = new Uint8Array(parent.length);
  for (let frame = 1; frame < parent.length; frame++) {
    hasJava[frame] = +(kind[frame] < STUB) | hasJava[parent[frame]];
  }
  let applicationNs = 0;
  forEachSample((sample) => {
    const stack = data.samples.stack[sample];
    const { role } = data.threads[data.samples.thread[sample]];
    if (hasJava[stack] || role === "application") applicationNs += sampledNs(sample);
  });
  // The last stack in which a method was seen at all, twice, and with a frame of its own.
  const [once, twice, framed] = [0, 1, 2].map(() => new Uint32Array(rows.length));
  sampledStacks().forEach((ns, stack) => {
    let isInnermost = true;
    for (let frame = stack; frame && ns; frame = parent[frame]) {
      if (kind[frame] >= STUB) continue;
      const row = rows[method[frame]];
      if (isInnermost) row.selfNs += ns;
      isInnermost = false;
      if (once[row.method] !== stack) {
        once[row.method] = stack;
        row.totalNs += ns;
        row.inlinedNs += ns;
      } else if (twice[row.method] !== stack) {
        twice[row.method] = stack;
        row.recursiveNs += ns;
      }
      if (kind[frame] < INLINED && framed[row.method] !== stack) {
        framed[row.method] = stack;
        row.inlinedNs -= ns;
      }
    }
  });
  for (const row of rows) {
    row.selfShare = row.selfNs / applicationNs || 0;
    row.totalShare = row.totalNs / applicationNs || 0;
  }
}

/** @param {Row[]} rows */
function addCalls(rows) {
  const { method, exit, weight, flags } = data.calls;
  const [values, [wall, , offCpu]] = [data.values[state.metric], data.values];
  const [shown, { slowed }, { resolutionNs }] = [callMask(), data.flags, data];
  for (let call = 0; call < shown.length; call++) {
    if (!shown[call]) continue;
    const row = rows[method[call]];
    if (exit[call] === UNFINISHED) {
      row.unfinished++;
      if (flags[call] & data.flags.unmounted) row.unmounted++;
      continue;
    }
    row.timed++;
    row.weight += weight[call];
    row.sum += weight[call] * values[call];
    row.wallNs += weight[call] * wall[call];
    row.offCpuNs += weight[call] * offCpu[call];
    if (wall[call] < resolutionNs) row.unresolved += weight[call];
    if (flags[call] & slowed) row.slowed++;
    if (flags[call] & data.flags.statistics_only) row.withoutPath++;
  }
  for (const row of rows.filter(({ weight: sum }) => sum > 0)) {
    addSpread(row);
    row.bounds = boundsOf(row);
    row.calls = nearest(row.weight, row.bounds.calls);
    if (!state.range) Object.assign(row, wholeBounds(row.method, state.metric).reported);
  }
}

/** @param {Row} row */
function addSpread(row) {
  const [{ calls, values, weights }, shown] = [sortedCalls(), callMask()];
  const [first, last] = partOf(calls, row.method);
  const { floor } = data.metrics[state.metric];
  // The margin keeps rounding from skipping a value that lies exactly at a quantile.
  const whole = row.weight * (1 - 1e-9);
  row.mean = row.sum / row.weight;
  const capShare = 1 - OUTLIERS / row.timed;
  let [below, squares, capped] = [0, 0, 0];
  for (let at = first; at < last; at++) {
    const weight = weights[at];
    if (!weight || !shown[calls[at]]) continue;
    const value = values[at];
    if (below < 0.5 * whole) row.p50 = value;
    if (below < 0.99 * whole) row.p99 = value;
    if (below < capShare * whole) capped = value;
    row.max = value;
    row.aboveMedian += weight * Math.max(0, capped - row.p50 - floor);
    squares += weight * (value - row.mean) ** 2;
    below += weight;
  }
  row.cov = Math.sqrt(squares / row.weight) / row.mean || 0;
}

/**
 * Takes each method's amount out of that of its nearest callers that have one.
 * @param {Row[]} rows @param {(row: Row) => number} amountOf NaN where a method has none
 */
function lessCallees(rows, amountOf) {
  const amounts = rows.map((row) => (row.timed || row.unfinished ? amountOf(row) : NaN));
  const { parent, method, kind } = data.frames;
  const nearestCaller = new Int32Array(parent.length).fill(-1);
  for (let frame = 1; frame < parent.length; frame++) {
    const counts = kind[frame] < INLINED && amounts[method[frame]] >= 0;
    nearestCaller[frame] = counts ? method[frame] : nearestCaller[parent[frame]];
  }
  const { exit, weight, stack, method: callee } = data.calls;
  const [values, shown] = [data.values[state.metric], callMask()];
  const shares = Float64Array.from(rows, (row) => (row.sum && amounts[row.method] / row.sum) || 0);
  const left = Float64Array.from(amounts);
  for (let call = 0; call < shown.length; call++) {
    const caller = shown[call] && exit[call] !== UNFINISHED ? nearestCaller[stack[call]] : -1;
    if (caller >= 0) left[caller] -= shares[callee[call]] * weight[call] * values[call];
  }
  return left.map((rest) => Math.max(0, rest || 0));
}

/** @param {Row[]} rows */
function addGains(rows) {
  const { name } = data.metrics[state.metric];
  const isSampled = name === "wall" || name === "cpu";
  /** @param {Row} row */
  const isNamed = (row) => data.named.includes(row.method);
  /** @param {Row} row */
  const total = (row) => (isSampled ? Math.max(row.totalNs, isNamed(row) ? row.sum : 0) : row.sum);
  const own = isSampled
    ? rows.map((row) => row.selfNs + (name === "wall" && isNamed(row) ? row.offCpuNs : 0))
    : lessCallees(rows, total);
  const excess = lessCallees(rows, (row) => {
    if (row.timed < data.minCalls || row.recursiveNs > 0.1 * row.totalNs) return NaN;
    const waitingNs = name === "wall" && !isNamed(row) ? row.offCpuNs : 0;
    const rest = row.sum - waitingNs;
    const share = rest > 0 ? Math.max(0, row.aboveMedian - waitingNs) / rest : 0;
    return total(row) * (1 - (row.inlinedNs / row.totalNs || 0)) * share;
  });
  for (const row of rows) {
    row.gain = Math.max(own[row.method], excess[row.method]);
    if (!isSampled || excess[row.method] > own[row.method]) {
      const like = likeTotal(row, row.gain);
      // Without waiting, it is a part of what the samples show.
      /** @type {Interval} */
      const shown = isSampled && !isNamed(row) ? [row.selfNs, row.totalNs] : [0, Infinity];
      row.gainInterval = like && [nearest(like[0], shown), nearest(like[1], shown)];
    } else if (name === "wall" && isNamed(row) && row.offCpuNs > 0) {
      const waiting = state.range
        ? likeTotal(row, row.offCpuNs)
        : wholeBounds(row.method, OFF_CPU).sum;
      row.gainInterval = waiting && [row.selfNs + waiting[0], row.selfNs + waiting[1]];
    }
  }
}

/**
 * An amount that comes from timed calls is as uncertain as their total.
 * @param {Row} row @param {number} value @returns {Interval | null}
 */
function likeTotal(row, value) {
  const total = row.bounds?.sum;
  if (!total) return null;
  const share = value / nearest(row.sum, total) || 0;
  return [total[0] * share, total[1] * share];
}

const allRows = derived([...SCOPE, "metric"], () => {
  const rows = data.methods.map((_, method) => newRow(method));
  addSamples(rows);
  addCalls(rows);
  addGains(rows);
  return rows;
});

/** The methods that were seen, the most to gain first. */
export const ranking = derived([...SCOPE, "metric"], () =>
  allRows()
    .filter((row) => row.totalNs || row.timed || row.unfinished || data.named.includes(row.method))
    .filter((row) => data.methods[row.method].listed)
    .sort((a, b) => b.gain - a.gain || b.totalNs - a.totalNs || b.method - a.method),
);

/** The method to show when none has been chosen. */
export function leadingMethod() {
  const leading = ranking().slice(0, 5);
  return (leading.find((row) => row.timed) ?? leading[0])?.method ?? NONE;
}

/** @param {number} method */
export function rowOf(method) {
  return allRows()[method];
}

/** @param {Row} row */
export function isUnresolved(row) {
  return row.timed > 0 && row.unresolved >= row.weight / 2;
}

/** A value of the chosen metric. @param {number} value */
export function measured(value) {
  return showValue(value, data.metrics[state.metric]);
}

/** @param {Row} row */
export function showGain({ gain, gainInterval }) {
  const { unit } = data.metrics[state.metric];
  if (!gain) return "–";
  return gainInterval ? showTotal(gain, gainInterval, unit) : amount(gain, unit);
}

/** Inlined calls cannot be timed, so its count is only a lower bound. @param {Row} row */
export function isPartlyInlined({ inlinedNs, totalNs }) {
  return inlinedNs > 0 && inlinedNs >= 0.1 * totalNs;
}

/** @param {Row} row @param {"calls" | "mean" | "p50" | "p99" | "max" | "cov"} key */
export function perCall(row, key) {
  const [{ bounds }, metric] = [row, data.metrics[state.metric]];
  if (!bounds) return "";
  const isLowerBound = isPartlyInlined(row) || row.wallNs < row.weight * data.resolutionNs;
  if (key === "calls") return showCount(row.calls, bounds.calls, isLowerBound);
  if (key === "max") return measured(row.max);
  if (key !== "cov") return showWithin(row[key], bounds[key], metric) || "–";
  const hasMean = showWithin(row.mean, bounds.mean, metric);
  return row.timed < 2 || row.mean < metric.floor || !hasMean ? "–" : row.cov.toFixed(2);
}
