// Each method's calls in order of the chosen metric. They are sorted once for a metric; a new JVM
// or time range only filters them.

import { data, firstIndex, isJvmShown, timeRange } from "./data.js";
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

/** By method, then ascending. Calls without a value for the metric are left out. */
const callsInScope = derived([...SCOPE, "metric"], () => {
  const { start, thread } = data.calls;
  const values = data.values[state.metric];
  const [from, to] = timeRange();
  const threadsShown = data.threads.map(({ jvm }) => isJvmShown(jvm));
  const shown = new Uint8Array(start.length);
  for (let call = 0; call < start.length; call++) {
    const isInRange = start[call] >= from && start[call] <= to;
    shown[call] = +(isInRange && threadsShown[thread[call]] && values[call] >= 0);
  }
  const all = allCalls();
  const kept = new Uint32Array(all.length);
  let count = 0;
  for (let at = 0; at < all.length; at++) if (shown[all[at]]) kept[count++] = all[at];
  return kept.subarray(0, count);
});

/** @param {number} method @returns {Uint32Array} ascending */
export function callsOf(method) {
  const calls = callsInScope();
  const [first, last] = [method, method + 1].map((wanted) =>
    firstIndex(0, calls.length, (at) => data.calls.method[calls[at]] >= wanted),
  );
  return calls.subarray(first, method === NONE ? first : last);
}

/** The chosen method's calls in the chosen band of its histogram, ascending. */
export function callsInBand() {
  const calls = callsOf(state.method);
  const values = data.values[state.metric];
  const [least, most] = state.band ?? [-Infinity, Infinity];
  return calls.subarray(
    firstIndex(0, calls.length, (at) => values[calls[at]] >= least),
    firstIndex(0, calls.length, (at) => values[calls[at]] > most),
  );
}
