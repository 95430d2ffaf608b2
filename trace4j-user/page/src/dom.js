// Elements are made from text nodes alone, so that no traced name can become markup.

/** @typedef {Node | string | false | null | undefined} Child */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string | Partial<HTMLElementTagNameMap[Tag]>} properties a string is the class name
 * @param {Child[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function element(tag, properties, ...children) {
  const made = document.createElement(tag);
  Object.assign(made, typeof properties === "string" ? { className: properties } : properties);
  fill(made, ...children);
  return made;
}

/** @param {Element} parent @param {Child[]} children */
export function fill(parent, ...children) {
  parent.replaceChildren(...children.filter((child) => !!child).map((child) => child || ""));
}

/** @param {string} id @returns {HTMLElement} */
export function byId(id) {
  const found = document.getElementById(id);
  if (!found) throw new Error(`the page has no #${id}`);
  return found;
}

/** @param {string} className @param {() => void} onclick @param {Child[]} children */
export function button(className, onclick, ...children) {
  return element("button", { className, onclick, type: "button" }, ...children);
}

/** A bar filled to `share`, from 0 to 1. @param {number} share */
export function meter(share) {
  const bar = element("span", "meter");
  bar.style.setProperty("--share", `${Math.min(1, share || 0) * 100}%`);
  return bar;
}

/** A labelled figure. @param {string} label @param {string} value @param {string} [title] */
export function figure(label, value, title = "") {
  const parts = [element("dt", "", label), element("dd", "", value)];
  return element("div", { className: "figure", title }, ...parts);
}

/** @param {string} colour a custom property of the style sheet @param {string} label */
export function legendItem(colour, label) {
  const swatch = element("i", "swatch");
  swatch.style.background = `var(--${colour})`;
  return element("span", "legend-item", swatch, label);
}

/** @param {{clientX: number, clientY: number}} at @param {string} title @param {string[]} lines */
export function showTip(at, title, ...lines) {
  const tip = byId("tip");
  fill(tip, element("b", "", title), ...lines.map((line) => line && element("div", "", line)));
  tip.hidden = false;
  const below = at.clientY + 16;
  const top = below + tip.offsetHeight < innerHeight ? below : at.clientY - tip.offsetHeight - 10;
  const left = Math.max(4, Math.min(at.clientX + 12, innerWidth - tip.offsetWidth - 8));
  tip.style.translate = `${left}px ${top}px`;
}

export function hideTip() {
  byId("tip").hidden = true;
}
