// The style sheet holds every colour; canvases look them up here.

import { byId } from "./dom.js";
import { state, update } from "./state.js";

export const FONT = '11px Inter, system-ui, "Segoe UI", sans-serif';
const METHOD_COLOURS = 10;

/** @type {Record<keyof typeof SHADES, Map<string, string>>} */
const colours = { plain: new Map(), pale: new Map(), strong: new Map() };
const METHOD_NAMES = Array.from({ length: METHOD_COLOURS }, (_, index) => `method-${index}`);

const SHADES = { plain: "transparent 0%", pale: "var(--panel) 45%", strong: "var(--text) 30%" };

/**
 * @param {string} name a custom property of the style sheet
 * @param {keyof typeof SHADES} shade @returns {string}
 */
export function colour(name, shade = "plain") {
  let value = colours[shade].get(name);
  if (!value) {
    const probe = byId("colour-probe");
    probe.style.color = `color-mix(in srgb, var(--${name}), ${SHADES[shade]})`;
    value = getComputedStyle(probe).color;
    colours[shade].set(name, value);
  }
  return value;
}

/** @param {number} method @param {keyof typeof SHADES} shade */
export function methodColour(method, shade) {
  return colour(METHOD_NAMES[method % METHOD_COLOURS], shade);
}

/** @param {boolean} dark */
export function setTheme(dark) {
  document.documentElement.style.colorScheme = dark ? "dark" : "light";
  for (const known of Object.values(colours)) known.clear();
  update({ dark });
}

export function mountTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)");
  system.onchange = () => setTheme(system.matches);
  byId("theme").onclick = () => setTheme(!state.dark);
  setTheme(system.matches);
}
