// Each method's calls in order of the chosen metric. They are sorted once for a metric; a new JVM
// or time range only filters them.

import { UNFINISHED, data, firstIndex, isJvmShown, timeRange } from "./data.js";
import { NONE, SCOPE, derived, state } from "./state.js";

/**
 * A stable counting sort.
 * @param {Uint32Array} calls @param {ArrayLike<number>} keys for each call @param {number} keyCount
 */
function sortedBy(calls, keys, keyCount) {
  const next = new Uint32Array(keyCount + 1);
  for (let call = 0; call < calls.length; call++) next[keys[call] + 1]++;
  for (let key = 0; key < keyCount; key++) next[key + 1] += next[key];
  const sorted = new Uint32Array(calls.length);
  for (let at = 0; at < calls.length; at++) sorted[next[keys[calls[at]]]++] = calls[at];
  return sorted;
}

const allCalls = derived(["metric"], () => {
  // Floats that are not negative sort as their bits do.
  const bits = new Uint32Array(data.values[state.metric].buffer);
  const [low, high] = [new Uint16Array(bits), new Uint16Array(bits.length)];
  const unsorted = new Uint32Array(bits.length);
  for (let call = 0; call < bits.length; call++) {
    high[call] = bits[call] >>> 16;
    unsorted[call] = call;
  }
  const byValue = sortedBy(sortedBy(unsorted, low, 1 << 16), high, 1 << 16);
  return sortedBy(byValue, data.calls.method, data.methods.length);
});

/** 1 for each call of the chosen JVM and time that has a value for the metric. */
export const callMask = derived([...SCOPE, "metric"], () => {
  const { start, thread } = data.calls;
  const values = data.values[state.metric];
  const [from, to] = timeRange();
  const threadsShown = data.threads.map(({ jvm }) => isJvmShown(jvm));
  const shown = new Uint8Array(start.length);
  for (let call = 0; call < start.length; call++) {
    const isInRange = start[call] >= from && start[call] <= to;
    shown[call] = +(isInRange && threadsShown[thread[call]] && values[call] >= 0);
  }
  return shown;
});

/**
 * All calls by method, then ascending, with their values and the weights that count. Read in this
 * order from the recording's own columns, each would miss the CPU's cache.
 */
export const sortedCalls = derived(["metric"], () => {
  const calls = allCalls();
  const { exit, weight } = data.calls;
  const own = data.values[state.metric];
  const [values, weights] = [0, 1].map(() => new Float32Array(calls.length));
  for (let at = 0; at < calls.length; at++) {
    values[at] = own[calls[at]];
    weights[at] = exit[calls[at]] === UNFINISHED ? 0 : weight[calls[at]];
  }
  return { calls, values, weights };
});

/** The part of `calls` that is a method's. @param {Uint32Array} calls by method @param {number} method */
export function partOf(calls, method) {
  return [method, method + 1].map((wanted) =>
    firstIndex(0, calls.length, (at) => data.calls.method[calls[at]] >= wanted),
  );
}

/** The chosen method's calls in the chosen JVM and time, ascending. */
export const chosenCalls = derived([...SCOPE, "metric", "method"], () => {
  const [all, shown] = [allCalls(), callMask()];
  const [first, last] = state.method === NONE ? [0, 0] : partOf(all, state.method);
  const kept = new Uint32Array(last - first);
  let count = 0;
  for (let at = first; at < last; at++) if (shown[all[at]]) kept[count++] = all[at];
  return kept.subarray(0, count);
});

/** The chosen method's calls in the chosen band of its histogram, ascending. */
export function callsInBand() {
  const calls = chosenCalls();
  const values = data.values[state.metric];
  const [least, most] = state.band ?? [-Infinity, Infinity];
  return calls.subarray(
    firstIndex(0, calls.length, (at) => values[calls[at]] >= least),
    firstIndex(0, calls.length, (at) => values[calls[at]] > most),
  );
}
