// A canvas that scrolls through content of any height, and draws only the part in sight.

import { element, hideTip } from "./dom.js";
import { FONT } from "./theme.js";

const CHARACTER_PX = 6.1;

export class Surface {
  /** @param {HTMLElement} scroller @param {(pen: CanvasRenderingContext2D) => void} paint */
  constructor(scroller, paint) {
    this.scroller = scroller;
    this.paint = paint;
    this.canvas = element("canvas", "");
    this.content = element("div", "", this.canvas);
    this.pending = false;
    scroller.append(this.content);
    scroller.onscroll = () => this.redraw();
    scroller.onpointerleave = hideTip;
    new ResizeObserver(() => this.redraw()).observe(scroller);
  }

  get width() {
    return this.scroller.clientWidth;
  }

  get height() {
    return this.scroller.clientHeight;
  }

  get top() {
    return this.scroller.scrollTop;
  }

  /** @param {number} px */
  setContentHeight(px) {
    this.content.style.height = `max(100%, ${px}px)`;
  }

  /** Paints at most once a frame. */
  redraw() {
    if (this.pending) return;
    this.pending = true;
    requestAnimationFrame(() => {
      this.pending = false;
      const { canvas, width, height } = this;
      const pen = canvas.getContext("2d");
      if (!pen || !width || !height) return;
      canvas.width = Math.round(width * devicePixelRatio);
      canvas.height = Math.round(height * devicePixelRatio);
      canvas.style.width = `${width}px`;
      canvas.style.height = `${height}px`;
      pen.scale(devicePixelRatio, devicePixelRatio);
      pen.font = FONT;
      pen.textBaseline = "middle";
      this.paint(pen);
    });
  }
}

/**
 * Writes as much of `text` as fits.
 * @param {CanvasRenderingContext2D} pen @param {string} text
 * @param {number} x @param {number} y @param {number} width
 */
export function label(pen, text, x, y, width) {
  const room = Math.floor(width / CHARACTER_PX);
  if (room < 4) return;
  pen.fillText(text.length > room ? `${text.slice(0, room - 1)}…` : text, x, y, width);
}
