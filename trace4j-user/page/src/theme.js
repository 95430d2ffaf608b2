// The style sheet holds every colour; canvases look them up here.

import { byId } from "./dom.js";
import { state, update } from "./state.js";

export const FONT = '11px Inter, system-ui, "Segoe UI", sans-serif';
const METHOD_COLOURS = 10;

/** @type {Map<string, string>} */
const colours = new Map();

/** @param {string} name a custom property of the style sheet @returns {string} */
export function colour(name) {
  let value = colours.get(name);
  if (!value) {
    const probe = byId("colour-probe");
    probe.style.color = `var(--${name})`;
    value = getComputedStyle(probe).color;
    colours.set(name, value);
  }
  return value;
}

/** @param {number} method */
export function methodColour(method) {
  return colour(`method-${method % METHOD_COLOURS}`);
}

/** @param {boolean} dark */
export function setTheme(dark) {
  document.documentElement.style.colorScheme = dark ? "dark" : "light";
  colours.clear();
  update({ dark });
}

export function mountTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)");
  system.onchange = () => setTheme(system.matches);
  byId("theme").onclick = () => setTheme(!state.dark);
  setTheme(system.matches);
}
