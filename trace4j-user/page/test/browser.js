// Headless Chromium that reaches no network, and the steps that its scripts share.

import { chromium } from "playwright-core";

/** Runs `use` with a fresh page. */
export async function withPage(use, options = {}) {
  const browser = await chromium.launch({
    executablePath: process.env.CHROMIUM,
    args: ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"],
  });
  try {
    const viewport = { width: 1440, height: 900 };
    const context = await browser.newContext({ viewport, ...options });
    context.setDefaultTimeout(120_000);
    return await use(await context.newPage());
  } finally {
    await browser.close();
  }
}

export const painted = (page) =>
  page.evaluate(() => new Promise((done) => requestAnimationFrame(() => setTimeout(done))));

/** Drags across a plot, between two shares of its width. */
export async function drag(page, plot, from, to, steps = 4) {
  const { x, y, width, height } = await page.locator(`${plot} .u-over`).boundingBox();
  await page.mouse.move(x + width * from, y + height / 2);
  await page.mouse.down();
  await page.mouse.move(x + width * to, y + height / 2, { steps });
  await page.mouse.up();
  await painted(page);
}
