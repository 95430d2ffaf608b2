// node page.js SCENARIO PAGE.html [CASES.json]
// Plays a scenario on the page of the recording that a test in tests/viewer makes.

/* global modules */
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { pathToFileURL } from "node:url";
import { drag, painted, withPage } from "./browser.js";
import { POOL_SCENARIOS } from "./pool.js";
import { choose, names, opened, press, shows } from "./steps.js";

const HOSTILE = "</script><img src=x onerror=alert`1`>";
const [scenario, file, cases] = process.argv.slice(2);

const FIELDS = {
  gain: "gain",
  selfShare: "self_share",
  totalShare: "total_share",
  timed: "invocations",
  unfinished: "unfinished",
  slowed: "slowed",
  mean: "mean",
  p50: "p50",
  p99: "p99",
  max: "max",
  cov: "cov",
};

/** The share of the CPU time and the timed calls under each of the report's call paths. */
async function matchesCallers(page, { method, descriptor, paths }) {
  const shown = await page.evaluate(
    ([name, signature]) => {
      const { data, framesOf } = modules["./data.js"];
      const isIt = (it) => it.name === name && it.descriptor === signature;
      modules["./state.js"].update({ method: data.methods.findIndex(isIt) });
      const site = (at) => `${data.methods[data.frames.method[at]].name}:${data.frames.line[at]}`;
      const entry = (path) => [framesOf(path.stack).map(site).reverse().join(), path];
      return Object.fromEntries(modules["./callers.js"].callerPaths().map(entry));
    },
    [method, descriptor],
  );
  for (const path of paths) {
    const callers = path.callers.map((it) => `${it.method}:${it.line}`).join();
    const { sampledNs, timed } = shown[callers];
    assert.deepEqual([sampledNs, timed], [path.total_ns, path.invocations], callers);
  }
}

const SCENARIOS = {
  ...POOL_SCENARIOS,

  async matches_reports(page) {
    for (const { choice, methods } of JSON.parse(readFileSync(cases, "utf8"))) {
      const rows = await page.evaluate((change) => {
        modules["./state.js"].update({ metric: 0, jvm: -1, range: null, ...change });
        const named = (row) => ({ ...row, ...modules["./data.js"].data.methods[row.method] });
        return modules["./ranking.js"].ranking().map(named);
      }, choice);
      assert.equal(rows.length, methods.length);
      assert.equal(rows[0].name, methods[0].method);
      for (const method of methods) {
        const row = rows.find(
          (it) => it.name === method.method && it.descriptor === method.descriptor,
        );
        await matchesCallers(page, method);
        if (method.invocations > 0) {
          const [low, high] = row.bounds.calls;
          const [calls, what] = [method.estimated_calls, `${JSON.stringify(choice)}: ${row.name}`];
          assert.ok(Math.abs(row.calls / calls - 1) < 0.005, `${what}: ${row.calls}, not ${calls}`);
          assert.ok(low <= calls * 1.005 && calls <= high * 1.005, `${what}: ${low} to ${high}`);
          const [own, its] = [row.bounds.calls, method.calls_interval].map((ends) =>
            ends.map(Math.fround),
          );
          if (!choice.range) assert.deepEqual(own, its, what);
          if (!choice.range) assert.equal(!row.gainInterval, !method.gain_interval, what);
        }
        for (const [own, field] of Object.entries(FIELDS)) {
          // The report's quantiles come from buckets 0.4% wide.
          const expected = method[field] ?? 0;
          const margin = 0.005 * (own === "gain" ? methods[0].gain : expected) + 1e-6;
          const what = `${JSON.stringify(choice)}: ${field} of ${row.name}`;
          assert.ok(
            Math.abs(row[own] - expected) <= margin,
            `${what} is ${row[own]}, not ${expected}`,
          );
        }
      }
    }
  },

  async shows_what_the_report_shows(page) {
    const [heading, ...lines] = readFileSync(cases, "utf8").trimEnd().split("\n");
    const cellsOf = (line) =>
      line
        .trim()
        .replace(/ {2}-(?= )/g, "  –")
        .split(/ {2,}/);
    const columns = cellsOf(heading);
    for (const cells of lines.map(cellsOf)) {
      const cell = (column) => cells[columns.indexOf(column)];
      const name = cells.at(-1).replace("app.", "");
      await choose(page, name);
      await painted(page);
      const row = await page.locator("#methods [aria-current] td").allTextContents();
      assert.deepEqual(
        row.slice(1),
        ["gain", "total", "calls", "p50", "p99", "CoV"].map(cell),
        name,
      );
      await shows(page, "#method-head", new RegExp(`Mean ${cell("mean")} `));
    }
    // One window lies in this range, which is too few to stand for other calls.
    await page.evaluate(() => modules["./state.js"].update({ range: [0, 5e8] }));
    await choose(page, "Shop.steady");
    await shows(page, "#method-head", /Calls ≥32 /, /Mean – /, /p99 – /);
  },

  async leads_from_a_method_to_one_call(page) {
    await press(page, "/");
    await page.keyboard.type("Cart::CHECK");
    assert.deepEqual(await names(page), ["Cart.checkout"]);
    await press(page, "Enter");
    await shows(page, "#method-head", /shop\.Cart\.checkout\(\)/, /Timed 400/, /Max 8\.10 ms/);
    await shows(page, "#paths", /Server\.handle :31 inlined/, /Thread\.run :840/);

    await shows(page, "#lines", /100\.0% Cart\.price line 12/);

    await press(page, "n");
    const callees = [/Cart\.price 6\.00 ms/, /Orders\.save 2\.00 ms/, /Object\.wait/];
    await shows(page, "#inspector", /Time 8\.10 ms/, /allocation 1\.00 kB/i, ...callees);
    await page.getByText("Show in the timeline").click();
    await shows(page, "#timeline-span", /12\.[12] ms in sight/);
    await page.locator("#timeline canvas").click({ position: { x: 560, y: 102 } });
    await shows(page, "#inspector", /One call of Cart\.price/, /Cart\.checkout :12/);
    await page.locator("#timeline canvas").click({ position: { x: 60, y: 72 } });
    await painted(page);
    await page.locator("#timeline canvas").hover({ position: { x: 560, y: 130 } });
    await shows(page, "#tip", /Thread\.run/, /400 samples in a row/);
    await press(page, "w");
    await shows(page, "#timeline-span", /6\.0\d ms in sight/);

    await press(page, "Escape", "Escape", "1");
    await drag(page, "#histogram", 0.6, 0.99);
    await shows(page, "#paths", /mean 6\.00 ms of 20 timed/);
    await choose(page, "Orders.save");
    await drag(page, "#overview", 0.05, 0.45);
    await shows(page, "#method-head", /Max 1\.00 ms/);
    await press(page, "Escape");
    await shows(page, "#method-head", /Max 2\.00 ms/);

    await press(page, "3");
    await page.locator("#flame canvas").hover({ position: { x: 500, y: 110 } });
    await shows(page, "#tip", /shop\.Tax\.rate/, /3\.00 s/, /100\.0% inlined, C2/);
    await page.fill("#search", "tax");
    await shows(page, "#flame-hint", /72\.3% of all samples match/);

    const background = () => page.evaluate(() => getComputedStyle(document.body).backgroundColor);
    const light = await background();
    await press(page, "Escape", "t");
    assert.notEqual(await background(), light);
  },

  async keeps_names_as_text(page) {
    await page.selectOption("#jvm", "1");
    assert.deepEqual((await names(page)).sort(), [HOSTILE, "Main.main", "Tiny.get"]);
    await choose(page, "Tiny.get");
    await shows(page, "#method-head", /p50 <1 µs/, /Calls ≥30/, /too short to tell/);
    await choose(page, HOSTILE);
    await shows(
      page,
      "#method-head",
      /Max 2\.00 ms/,
      /slowed 1 call/,
      /1 unfinished call left out/,
    );
    await press(page, "n");
    await shows(page, "#inspector", /on <\/script><img src=x/, /Unfinished/);
    await press(page, "2", "3", "4");
    assert.equal(await page.locator("img").count(), 0);
    const refusal = page.waitForEvent("console");
    await assert.rejects(
      page.evaluate(() => Object.assign(document.body, { innerHTML: "<b>" })),
      /TrustedHTML/,
    );
    await refusal;
    page.faults.length = 0;
  },

  async is_empty(page) {
    await shows(page, "#method-head", /no samples and no calls/);
    await press(page, "j", "n", "2", "w", "3", "ArrowDown");
    await press(page, "5");
    await shows(page, "#flame-hint", /No samples/);
    assert.ok(await page.locator("#flame-hint").isVisible());
    assert.equal(await page.getByRole("tab").count(), 4);
  },

  async leads_from_a_cause_to_its_holder(page) {
    const rows = (id) => page.locator(`${id} tbody tr`);
    const cache = /60\.0% 3 200 ms 300 ms waiting for a monitor in Cache\.get:40 held by refresher/;
    await shows(page, "#slow-causes", /6 calls of 50\.0 ms or more, 1\.00 s in all/);
    await shows(page, "#slow-causes tbody tr:first-child", cache);
    await shows(page, "#slow-call", /Call 2 200 ms on main, returned/, /199 ms to 201 ms/);
    await shows(
      page,
      "#slow-call",
      /190 ms 95\.0% Cache\.get from line 12 inlined 190 ms 95\.0% waiting for a monitor held by/,
      /10\.0 ms 5\.0% Tax\.of/,
      /Held by refresher Thread\.sleep .*Cache\.reload :77/,
    );

    await rows("#slow-causes").getByText("a socket").click();
    assert.equal(await rows("#slow-calls").count(), 1);
    await shows(
      page,
      "#slow-call",
      /threw/,
      /Session\.send .*waiting for a socket 10\.0\.0\.7:5432/,
    );
    assert.equal(await page.locator("#slow-tree").getByText("Socket.read").count(), 0);
    await page.getByText("Show library frames").click();
    await shows(page, "#slow-tree", /Session\.send .*Socket\.read .*waiting for a socket/);

    await press(page, "j");
    await shows(page, "#slow-call", /≥ 99\.0 ms on main, still running/);
    await press(page, "Escape", "n");
    assert.equal(await rows("#slow-calls").count(), 6);
    await page.evaluate(() => modules["./state.js"].update({ range: [0.5e9, 2.5e9] }));
    await shows(page, "#slow-calls", /2 calls/, / 3 2\.300 s 300 ms .* 2 1\.200 s 200 ms /);
    await press(page, "p");
    await shows(page, "#slow-call", /Call 3 /);
    await press(page, "Escape");
    await page.fill("#search", "orders");
    assert.equal(await rows("#slow-calls").count(), 1);
    await press(page, "Escape");

    await page.selectOption("#jvm", "1");
    const text = await page.locator("#slow-call").innerText();
    for (const words of ["on", "Woken by"]) assert.ok(text.includes(`${words} ${HOSTILE}`), text);
    assert.equal(await page.locator("img").count(), 0);
    await press(page, "1");
    assert.ok(await page.locator("#methods").isVisible());
  },

  async groups_by_endpoint(page) {
    await shows(page, "#slow-call", /endpoint GET \/cart trace_id 0{30}c2 .*tenant acme/);
    await page.getByText("By endpoint").click();
    await shows(
      page,
      "#slow-causes tbody tr:first-child",
      /60\.0% 3 200 ms 300 ms GET \/cart waiting for a monitor/,
    );
    await shows(page, "#slow-causes", /10\.0% 1 ≥ 99\.0 ms ≥ 99\.0 ms none known/);
    assert.ok((await page.locator("#slow-causes").innerText()).includes(HOSTILE));
    await page.locator("#slow-causes").getByText("POST /orders").click();
    await page.waitForFunction(() => location.hash.includes("endpoint=1"));
    await page.reload();
    await shows(page, "#slow-calls", /1 call /, /waiting for a socket/);
    await shows(page, "#slow-call", /trace_id 0{30}d1/);
    await page.getByText("By cause").click();
    await shows(page, "#slow-calls", /6 calls/);
  },

  async says_what_slow_calls_it_lacks(page) {
    await shows(page, "#slow-causes", /1,507 calls of/);
    await shows(page, "#slow-calls", /holds 1,000 of the 1,507/);
    // Its one call is shorter than all of the common cause's.
    await page.locator("#slow-causes").getByText("Mail.send").click();
    await shows(page, "#slow-call", /50\.0 ms on/, /sleeping/);
  },

  async is_filtered(page) {
    assert.deepEqual(await names(page), ["Orders.save"]);
    await shows(page, "#badges", /Only JVM 4242, method save, from/);
    await shows(page, "#tab-method", /Off-CPU time per call/, /Timed 200/, /p50 2\.00 ms/);
    const held = await page.evaluate(() => JSON.stringify(modules["./data.js"].data));
    assert.doesNotMatch(held, /onerror|Tiny/);
    await press(page, "3");
    await shows(page, "#flame-hint", /No samples/);
  },

  async has_a_million_calls(page) {
    await shows(page, "#subject", /1,000,034 timed calls/);
    await choose(page, "Cart.price");
    await shows(page, "#method-head", /Timed 333,334/);
    await press(page, "2", ...Array(20).fill("w"));
    await shows(page, "#timeline-span", /3\.18 ms in sight/);
  },
};

await withPage(async (page) => {
  const url = pathToFileURL(file).href;
  page.faults = [];
  page.on("pageerror", (error) => page.faults.push(error.stack));
  page.on("console", (message) => message.type() === "error" && page.faults.push(message.text()));
  page.on(
    "request",
    (request) => !request.url().startsWith(url) && page.faults.push(request.url()),
  );
  await page.goto(url);
  await opened(page);
  assert.deepEqual(page.faults, []);
  await SCENARIOS[scenario](page);
  assert.deepEqual(page.faults, []);
});
