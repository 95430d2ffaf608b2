// Headless Chromium that reaches no network.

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
