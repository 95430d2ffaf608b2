// node perfetto.js UI_FOLDER TRACE SQL...
// Opens a trace in the Perfetto UI, and prints its trace processor's answers as JSON.

import { existsSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { withPage } from "./browser.js";

const ORIGIN = "https://perfetto.test";

/** The UI is served from disk without a socket, and every other request is dropped. */
export async function openInPerfetto(page, folder, trace) {
  await page.context().route("**/*", (route) => {
    const { origin, pathname } = new URL(route.request().url());
    const path = join(folder, pathname === "/" ? "index.html" : pathname);
    return origin === ORIGIN && existsSync(path) ? route.fulfill({ path }) : route.abort();
  });
  await page.addInitScript(() => delete Navigator.prototype.serviceWorker);
  await page.goto(ORIGIN);
  await page.locator("input.trace_file").setInputFiles(trace);
  await page.waitForFunction(() => globalThis.app?.trace?.workspace.flatTracks.length > 0);
}

async function query(sql) {
  const result = await globalThis.app.trace.engine.query(sql);
  const rows = [];
  for (const row = result.iter({}); row.valid(); row.next()) {
    const values = result.columns().map((column) => row.get(column));
    rows.push(values.map((value) => (typeof value === "bigint" ? Number(value) : value)));
  }
  return rows;
}

if (process.argv[1] === fileURLToPath(import.meta.url)) {
  const [folder, trace, ...queries] = process.argv.slice(2);
  await withPage(async (page) => {
    await openInPerfetto(page, folder, trace);
    const answers = [];
    for (const sql of queries) answers.push(await page.evaluate(query, sql));
    console.log(JSON.stringify(answers));
  });
}
