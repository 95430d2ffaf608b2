// node smoothness.js PAGE.html
// Measures how long a page takes to open, and to answer each action with a painted frame.

import { statSync } from "node:fs";
import { pathToFileURL } from "node:url";
import { drag, painted, withPage } from "./browser.js";

const file = process.argv[2];

await withPage(async (page) => {
  const devTools = await page.context().newCDPSession(page);
  await devTools.send("Performance.enable", { timeDomain: "threadTicks" });
  const cpuMs = async () => {
    const { metrics } = await devTools.send("Performance.getMetrics");
    return 1000 * metrics.find(({ name }) => name === "ThreadTime").value;
  };

  async function measure(name, repeats, action) {
    const [walls, cpus] = [[], []];
    for (let count = 0; count < repeats; count++) {
      const [cpu, wall] = [await cpuMs(), performance.now()];
      await action(count);
      await painted(page);
      walls.push(performance.now() - wall);
      cpus.push((await cpuMs()) - cpu);
    }
    const cells = [cpus, walls].flatMap((times) => {
      times.sort((a, b) => a - b);
      return [times[repeats >> 1], times.at(-1)].map((ms) => ms.toFixed(0).padStart(10));
    });
    console.log(name.padEnd(28) + cells.join(""));
  }
  const press = (key) => () => page.keyboard.press(key);

  console.log(`${(statSync(file).size / 1e6).toFixed(1)} MB. In ms; CPU is the main thread's.`);
  console.log(`${"".padEnd(28)}CPU median     worst  wall med.     worst`);
  await measure("open", 1, async () => {
    await page.goto(pathToFileURL(file).href);
    await page.locator("#status", { hasText: "Opening" }).waitFor({ state: "hidden" });
  });
  await measure("nothing", 9, async () => {});
  await measure("pick a method", 9, (count) => page.keyboard.press("jk"[count % 2]));
  await measure("pick a call", 9, press("n"));
  await page.keyboard.press("Escape");
  await page.keyboard.press("/");
  await measure("search, a letter", 9, (count) => page.keyboard.press("app.class"[count]));
  await page.keyboard.press("Escape");
  await measure("choose a time range", 5, (count) => drag(page, "#overview", count / 50, 0.9, 1));
  await page.keyboard.press("Escape");
  await measure("choose a metric", 4, (count) =>
    page.selectOption("#metric", `${(count + 1) % 2}`),
  );

  await measure("open the timeline", 1, press("2"));
  const { x, y, width } = await page.locator("#timeline").boundingBox();
  await page.mouse.move(x + width / 2, y + 100);
  await measure("zoom", 15, () => page.mouse.wheel(0, -40));
  await page.mouse.down();
  await measure("pan", 15, (count) => page.mouse.move(x + width / 2 - 10 * (count + 1), y + 100));
  await page.mouse.up();

  await measure("open the flame graph", 1, press("3"));
  await measure("zoom the flame graph", 9, press("ArrowDown"));
  await page.keyboard.press("0");
  await page.keyboard.press("/");
  await measure("search it, a letter", 9, (count) => page.keyboard.press("class1234"[count]));
});
