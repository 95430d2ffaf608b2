// The causes or endpoints of slow calls, and the calls of the chosen one. src/view/slow.rs packs them.

import { data, isJvmShown } from "./data.js";
import { button, byId, element, fill, meter } from "./dom.js";
import { amount, counted, moment, percent } from "./format.js";
import { nameMatches } from "./search.js";
import { ENDINGS, drawSlowCall, lengthOf } from "./slow-call.js";
import { NONE, SCOPE, derived, state, update, watch } from "./state.js";

/** @import { Child } from "./dom.js" */
/** @import { Branch, SlowCall } from "./slow-call.js" */
/** @import { Key } from "./state.js" */

/**
 * @typedef {{words: string, blamed: string, lengths: [median: string, max: string]} &
 *   Record<"share" | "calls" | "example", number>} Group
 */

/**
 * @typedef {object} Slow
 * @property {number} thresholdNs
 * @property {number} count of all slow calls, of which `calls` may be only some
 * @property {number} wallNs
 * @property {number} notFollowed
 * @property {Group[]} causes
 * @property {number} otherCauses
 * @property {Group[]} endpoints
 * @property {number} otherEndpoints
 * @property {SlowCall[]} calls
 */

/** @type {Key[]} */
const FILTERS = [...SCOPE, "search", "cause", "endpoint", "byEndpoint"];

/** What the calls are grouped by: its key in the state, its groups, and how many are left out. */
const grouping = () =>
  state.byEndpoint
    ? {
        key: /** @type {const} */ ("endpoint"),
        title: "Endpoint",
        groups: data.slow.endpoints,
        others: data.slow.otherEndpoints,
      }
    : {
        key: /** @type {const} */ ("cause"),
        title: "Cause",
        groups: data.slow.causes,
        others: data.slow.otherCauses,
      };

/** @param {Branch} branch @returns {boolean} */
const hasMatch = ({ name, children }) => nameMatches(name) || children.some(hasMatch);

/** The longest first. As in `trace4j slow`, a call belongs to the time at which it began. */
const listed = derived(FILTERS, () => {
  const [from, to] = state.range ?? [0, Infinity];
  return data.slow.calls
    .filter(({ jvm, startNs }) => isJvmShown(jvm) && startNs >= from && startNs <= to)
    .filter(({ cause, tree }) => [NONE, cause].includes(state.cause) && hasMatch(tree))
    .filter(({ endpoint }) => state.endpoint === NONE || state.endpoint === endpoint)
    .sort((a, b) => b.wallNs - a.wallNs);
});

const opened = () => listed().find(({ id }) => id === state.slowCall) ?? listed().at(0);

/** @param {string[]} headings @param {HTMLElement[]} rows */
function table(headings, rows) {
  const head = element("tr", "", ...headings.map((heading) => element("th", "", heading)));
  const whole = element("table", "", element("thead", "", head), element("tbody", "", ...rows));
  return element("div", "slow-table", whole);
}

/** @param {() => void} onclick @param {Child[][]} cells */
function row(onclick, cells) {
  return element("tr", { onclick }, ...cells.map((cell) => element("td", "", ...cell)));
}

/** @param {string} id @param {number} index */
function markRow(id, index) {
  byId(id).querySelector("[aria-current]")?.removeAttribute("aria-current");
  const chosen = byId(id).querySelector("tbody")?.rows[index];
  chosen?.setAttribute("aria-current", "true");
  chosen?.scrollIntoView({ block: "nearest" });
}

/** @param {number} index */
function chooseGroup(index) {
  const { key, groups } = grouping();
  update({ [key]: index, slowCall: groups[index].example });
}

function drawGroups() {
  const { count, thresholdNs, wallNs, notFollowed, endpoints } = data.slow;
  const { key, title, groups, others } = grouping();
  const regroup = () => update({ byEndpoint: !state.byEndpoint });
  const rows = groups.map(({ words, blamed, share, calls, lengths }, index) =>
    row(
      () => chooseGroup(index),
      [
        [meter(share), percent(share)],
        [calls.toLocaleString("en")],
        [lengths[0]],
        [lengths[1]],
        [element("bdi", "", words), " ", element("bdi", "quiet", blamed)],
      ],
    ),
  );
  const otherShare = 1 - groups.reduce((sum, { share }) => sum + share, 0);
  const about = [
    `${counted(count, "call")} of ${amount(thresholdNs, "ns")} or more,`,
    `${amount(wallNs, "ns")} in all, over the whole page.`,
    others > 0 && `Left out: ${counted(others, key)} with ${percent(otherShare)}.`,
    notFollowed > 0 && `Not followed: ${counted(notFollowed, "possible slow call")}.`,
  ];
  fill(
    byId("slow-causes"),
    element(
      "header",
      "",
      element("h2", "", `${title}s`),
      element("span", "quiet grow", about.filter(Boolean).join(" ")),
      endpoints.length > 0 &&
        button("chip", regroup, state.byEndpoint ? "By cause" : "By endpoint"),
    ),
    table(["Share", "Calls", "Median", "Max", title], rows),
  );
}

function drawCalls() {
  const { calls, causes, count } = data.slow;
  const { key } = grouping();
  const rows = listed().map((call) =>
    row(
      () => update({ slowCall: call.id }),
      [
        [`${call.id}`],
        [moment(call.endNs, 1e6)],
        [lengthOf(call)],
        [ENDINGS[call.exit]],
        [element("bdi", "", state.cause === NONE ? causes[call.cause].words : call.thread)],
      ],
    ),
  );
  const [held, all] = [calls.length, count].map((number) => number.toLocaleString("en"));
  const lack = `The page holds ${held} of the ${all}: each cause's median and its longest. trace4j slow lists all.`;
  fill(
    byId("slow-calls"),
    element(
      "header",
      "",
      element("h2", "grow", counted(rows.length, "call")),
      state[key] !== NONE && button("chip", () => update({ [key]: NONE }), `All ${key}s`),
    ),
    table(["Call", "Ended at", "Length", "How", state.cause === NONE ? "Cause" : "Thread"], rows),
    calls.length < count && element("footer", "quiet", lack),
  );
  markRow("slow-causes", state[key]);
}

/** @param {number} steps */
export function stepCause(steps) {
  const { key, groups } = grouping();
  chooseGroup(Math.max(0, Math.min(groups.length - 1, state[key] + steps)));
}

/** @param {number} steps towards the shorter calls */
export function stepSlowCall(steps) {
  const open = opened();
  const call = open && listed()[listed().indexOf(open) + steps];
  if (call) update({ slowCall: call.id });
}

export function mountSlow() {
  if (!data.slow.count) return;
  state.slowCall = data.slow.causes[0].example;
  watch(["byEndpoint"], drawGroups, "slow");
  watch(FILTERS, drawCalls, "slow");
  const drawOpened = () => {
    const call = opened();
    markRow("slow-calls", call ? listed().indexOf(call) : NONE);
    drawSlowCall(call);
  };
  watch([...FILTERS, "slowCall"], drawOpened, "slow");
}
