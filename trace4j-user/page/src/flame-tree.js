// The samples as a tree of methods: paths that differ only in lines and tiers are merged.

import { data, sampledStacks } from "./data.js";
import { NONE } from "./state.js";

/**
 * @typedef {object} Box
 * @property {number} method
 * @property {Box | null} parent
 * @property {Map<number, Box>} byMethod
 * @property {Box[]} children in order of their names
 * @property {number} depth
 * @property {number} left the CPU time of everything to its left, in nanoseconds
 * @property {number} totalNs
 * @property {number[]} kindNs its CPU time by the kind of frame; sparse
 */

/** The CPU time of the chosen samples in and under each frame. */
function frameTotals() {
  const { parent, method } = data.frames;
  // After `--method`, the page holds the other samples only to take shares of.
  const passes = new Uint8Array(parent.length);
  passes[0] = +data.methods.every(({ listed }) => listed);
  for (let frame = 1; frame < parent.length; frame++) {
    passes[frame] = passes[parent[frame]] | +data.methods[method[frame]].listed;
  }
  const totals = sampledStacks().map((ns, stack) => ns * passes[stack]);
  // A parent's index is below its children's.
  for (let frame = parent.length - 1; frame > 0; frame--) totals[parent[frame]] += totals[frame];
  return totals;
}

/** @param {number} method @param {Box | null} parent @returns {Box} */
function newBox(method, parent) {
  const depth = parent ? parent.depth + 1 : 0;
  const byMethod = new Map();
  return { method, parent, byMethod, children: [], depth, left: 0, totalNs: 0, kindNs: [] };
}

/** @returns {Box[][]} row by row from the root, each from left to right */
export function flameRows() {
  const { parent, method, kind } = data.frames;
  const totals = frameTotals();
  const root = { ...newBox(NONE, null), totalNs: totals[0] };
  const boxes = new Map([[0, root]]);
  for (let frame = 1; frame < totals.length; frame++) {
    const above = totals[frame] > 0 && boxes.get(parent[frame]);
    if (!above) continue;
    const box = above.byMethod.get(method[frame]) ?? newBox(method[frame], above);
    above.byMethod.set(box.method, box);
    box.totalNs += totals[frame];
    box.kindNs[kind[frame]] = (box.kindNs[kind[frame]] ?? 0) + totals[frame];
    boxes.set(frame, box);
  }
  const rows = [];
  for (let row = [root]; row.length; row = row.flatMap(placeChildren)) rows.push(row);
  return rows;
}

/** @param {Box} box */
function placeChildren(box) {
  const name = (/** @type {Box} */ child) => data.methods[child.method].name;
  box.children = [...box.byMethod.values()].sort((a, b) => (name(a) < name(b) ? -1 : 1));
  let { left } = box;
  for (const child of box.children) {
    child.left = left;
    left += child.totalNs;
  }
  return box.children;
}

/** The CPU time under the boxes that pass, counted once. @param {Box} root @param {(box: Box) => boolean} passes */
export function coveredNs(root, passes) {
  let total = 0;
  const open = [...root.children];
  for (let box = open.pop(); box; box = open.pop()) {
    if (passes(box)) total += box.totalNs;
    else for (const child of box.children) open.push(child);
  }
  return total;
}
