// What `trace4j report` says of the whole recording.

import { data, fullName } from "./data.js";
import { button, byId, element, fill } from "./dom.js";
import { update } from "./state.js";

/** @import { Recording } from "./data.js" */

/** @param {Recording["findings"][number]} finding */
export function findingCard({ headline, evidence }) {
  return element("p", "finding", element("b", "", headline), evidence);
}

export function mountSummary() {
  const findings = data.findings.map((finding) => {
    const { method } = finding;
    const card = findingCard(finding);
    if (method === null) return card;
    const open = button("chip", () => update({ method, tab: "method" }), "Show");
    open.title = fullName(method);
    card.prepend(open);
    return card;
  });
  const sections = [
    ["Warnings", ...data.warnings],
    ...data.about.split("\n\n").map((text) => text.split("\n")),
  ];
  fill(
    byId("tab-summary"),
    element("h2", "", "Findings", element("span", "prefix", "over the whole recording")),
    ...(findings.length ? findings : [element("p", "quiet", "Nothing stands out.")]),
    ...sections
      .filter((lines) => lines.length > 1)
      .flatMap(([title, ...lines]) => [
        element("h2", "", title),
        element(
          "ul",
          "about",
          ...lines.map((line) => element("li", "", line.replace(/^ +(- )?/, ""))),
        ),
      ]),
  );
}
