// One slow call: where its time went, and who held it up.

import { button, byId, element, fill, meter } from "./dom.js";
import { amount, counted, moment, percent, splitName } from "./format.js";

/** @typedef {{sites: [string, number][], others: number}} Path the innermost first */

/**
 * A method, or a wait in its parent. Its smallest children are left out.
 * @typedef {Record<"name" | "detail", string> & Record<"line" | "wallNs" | "selfNs", number> &
 *   Record<"isInlined" | "isWait" | "isLibrary", boolean> & {children: Branch[]}} Branch
 */

/**
 * @typedef {{words: string, wallNs: number, count: number, peer: string,
 *   holder: {thread: string, isWaker: boolean, path: Path} | null}} Wait
 */

/**
 * @typedef {Record<"id" | "cause" | "jvm" | "startNs" | "endNs" | "wallNs" | "minNs" | "cpuNs" |
 *   "otherWaits", number> & {thread: string, maxNs: number | null, exit: keyof typeof ENDINGS,
 *   callers: Path, waits: Wait[], tree: Branch, endpoint: number | null, isOpen: boolean,
 *   request: [string, string][]}} SlowCall
 */

export const ENDINGS = {
  return: "returned",
  exception: "threw",
  unseen: "ended",
  unfinished: "still running",
};

const FRAMES_AT_FIRST = 6;

let showsLibraries = false;

/** With its start or its end unknown, a length is only a lower bound. @param {SlowCall} call */
export function lengthOf({ wallNs, minNs, isOpen }) {
  return isOpen ? `≥ ${amount(minNs, "ns")}` : amount(wallNs, "ns");
}

/** @param {Branch} branch @param {Branch} [folded] its caller, where that has no row */
function label({ name, line, detail, isWait, isInlined }, folded) {
  const place = folded ? `${splitName(folded.name).short}:${line}` : `line ${line}`;
  if (isWait) return [element("b", "wait", name), element("bdi", "quiet", detail)];
  return [
    element("bdi", { className: isInlined ? "inlined" : "", title: name }, splitName(name).short),
    line > 0 && element("span", "quiet", `from ${place}`),
    isInlined && element("span", "tag", "inlined"),
  ];
}

/** The first call into a library is shown, and of what follows in it only where the time splits.
 * @param {Branch} branch */
function unfolded(branch) {
  while (!showsLibraries && branch.isLibrary && branch.children[0]?.isLibrary) {
    if (branch.children[0].wallNs < branch.wallNs) break;
    branch = branch.children[0];
  }
  return branch;
}

/** @param {SlowCall} call */
function tree(call) {
  const lines = element("div", { id: "slow-tree" });
  /** @param {number} wallNs @param {number} level @param {(Node | false)[]} words */
  const addLine = (wallNs, level, ...words) => {
    const share = wallNs / call.wallNs;
    const where = element("span", "where", ...words);
    where.style.setProperty("--level", `${level}`);
    const figures = [amount(wallNs, "ns"), percent(share)].map((it) => element("span", "", it));
    lines.append(element("div", "branch", ...figures, meter(share), where));
  };
  /** @param {Branch} branch @param {number} level @param {Branch} [folded] */
  const addBranch = (branch, level, folded) => {
    addLine(branch.wallNs, level, ...label(branch, folded));
    const caller = unfolded(branch);
    const { children, selfNs, wallNs } = caller;
    for (const child of children)
      addBranch(child, level + 1, caller === branch ? undefined : caller);
    const restNs = children.reduce((left, child) => left - child.wallNs, wallNs);
    if (restNs > selfNs || (restNs > 0 && children.length > 0))
      addLine(restNs, level + 1, element("span", "quiet", restNs > selfNs ? "the rest" : "itself"));
  };
  addBranch(call.tree, 0);
  return lines;
}

/** @param {Path} path */
function siteList({ sites, others }) {
  const items = sites.map(([method, line]) => {
    const { prefix, short } = splitName(method);
    const place = line > 0 && element("span", "line", `:${line}`);
    const site = element("span", "site", element("bdi", "name", short), place);
    return element("li", "fitted", site, element("span", "prefix", prefix.slice(0, -1)));
  });
  if (others) items.push(element("li", "quiet", `${counted(others, "older caller")} left out`));
  const list = element("ol", "frames", ...items.slice(0, FRAMES_AT_FIRST));
  const expand = button("link quiet", () => fill(list, ...items), "more callers");
  if (items.length > FRAMES_AT_FIRST) list.append(element("li", "", expand));
  return list;
}

/** @param {Wait} wait */
function waitCard({ words, wallNs, count, peer, holder }) {
  const times = count > 1 && ` (${counted(count, "wait")})`;
  const verb = holder?.isWaker ? "Woken" : "Held";
  return element(
    "div",
    "slow-wait",
    element("p", "", element("b", "", amount(wallNs, "ns")), " ", element("bdi", "", words), times),
    peer && element("p", "", "On ", element("b", "", peer)),
    holder && element("p", "", `${verb} by `, element("b", "", holder.thread)),
    holder && siteList(holder.path),
  );
}

/** @param {SlowCall} call */
function bounds({ minNs, maxNs, exit }) {
  const least = amount(minNs, "ns");
  if (maxNs === null) return `At least ${least}: nothing bounds its start.`;
  if (exit === "unfinished") return `Proven: ${least} or more.`;
  return `Proven: ${least} to ${amount(maxNs, "ns")}.`;
}

/** @param {SlowCall | undefined} call */
export function drawSlowCall(call) {
  const panel = byId("slow-call");
  if (!call) return fill(panel, element("header", "quiet", "No slow call in the page matches."));
  const toggle = () => {
    showsLibraries = !showsLibraries;
    drawSlowCall(call);
  };
  const ending = `, ${ENDINGS[call.exit]} at ${moment(call.endNs, 1e6)}`;
  const hasCallers = call.callers.sites.length > 0;
  fill(
    panel,
    element(
      "header",
      "",
      element("h2", "", `Call ${call.id}`),
      element("span", "grow", `${lengthOf(call)} on `, element("bdi", "", call.thread), ending),
      button("chip", toggle, `${showsLibraries ? "Fold" : "Show"} library frames`),
    ),
    element(
      "div",
      "slow-body",
      element("p", "quiet", `${bounds(call)} On the CPU: ${amount(call.cpuNs, "ns")}.`),
      ...call.request.map(([name, value]) =>
        element("p", "", element("bdi", "quiet", name), " ", element("bdi", "", value)),
      ),
      tree(call),
      call.waits.length > 0 && element("h3", "", "Waits"),
      ...call.waits.map(waitCard),
      call.otherWaits > 0 &&
        element("p", "quiet", `${counted(call.otherWaits, "shorter wait")} left out`),
      hasCallers && element("h3", "", "Called from"),
      hasCallers && siteList(call.callers),
    ),
  );
}
