//! Slow calls with known causes, and tables from before they had a place.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tempfile::TempDir;
use trace4j::analysis::synthetic::{MS, START_NS};
use trace4j::recording::Pod;

use super::servers::Server;
use super::{bounds, ensure_refused, known};
use crate::support::made_slow::{Activity, Holder, MadeSlow, SlowExit, SlowPart};

const CACHE: &str = "shop.Cart.checkout:12;shop.Cache.get:40";
const LEDGER: &str = "shop.Ledger.post:8;java.util.concurrent.locks.LockSupport.park";
const ODD_PEER: &str = "/tmp/it's\x1b[2J";

fn recording(host: &str, service: &str, user: &str) -> MadeSlow {
    let mut made = known::recording(host, 600);
    known::use_service(&mut made, service, user);
    made.calls("shop.Cart.load", START_NS, &[MS; 3]);
    MadeSlow::new(made)
}

/// Slow time: 2 s for a lock, 1.5 s for a monitor, 0.4 s for a file and 0.1 s for a CPU.
fn fleet() -> Result<TempDir> {
    let folder = tempfile::tempdir()?;
    for (host, walls_ms) in [("web-0", &[100, 200][..]), ("web-1", &[300, 900])] {
        let mut slow = recording(host, "shop", "www-data");
        let (namespace, pod) = ("prod".into(), format!("shop-{host}"));
        slow.made.writer.push_pod(slow.made.jvm, Pod { namespace, pod, ..Pod::default() });
        let holder = slow.holder("refresher", "shop.Cache.reload:77;java.lang.Thread.sleep");
        // It ends the longest wait, but a thread that was seen to hold the lock says more.
        let waker = Holder { is_waker: true, ..slow.holder("neighbour", "shop.Cache.get:41") };
        for (second, &wall_ms) in (0..).zip(walls_ms) {
            let holder = Some(if wall_ms == 900 { waker } else { holder });
            let wait = SlowPart { holder, ..slow.part(Activity::Monitor, CACHE, wall_ms - 10) };
            let work = slow.part(Activity::Running, "shop.Tax.of:5", 10);
            slow.call(second * 1000, SlowExit::Return, vec![wait, work]);
            slow.serves(wall_ms.into(), "GET /cart");
        }
        let so_far = slow.part(Activity::Lock, LEDGER, 500);
        slow.call(130_000, SlowExit::Unfinished, vec![so_far]);
        slow.save(&folder.path().join(format!("{host}.t4j")))?;
    }
    let mut next = recording("web-0", "shop", "www-data");
    let whole = next.part(Activity::Lock, LEDGER, 2000);
    next.call(130_000, SlowExit::Unseen, vec![whole]);
    next.save(&folder.path().join("web-0-next.t4j"))?;

    let mut batch = recording("job-0", "batch", "guest");
    let read = batch.part(Activity::File, "shop.Import.read:3;java.io.FileInputStream.read", 400);
    batch.call(0, SlowExit::Exception, vec![SlowPart { peer: ODD_PEER.into(), ..read }]);
    batch.has_unknown_start();
    let starved = batch.part(Activity::RunQueue, "shop.Import.parse:9", 100);
    batch.call(1000, SlowExit::Return, vec![starved]);
    batch.save(&folder.path().join("job-0.t4j"))?;
    Ok(folder)
}

fn causes(server: &Server, options: &[&str], fields: &[&str]) -> Result<Value> {
    let report = server.report(options)?;
    let causes = report["slow_calls"]["causes"].as_array().with_context(|| report.to_string())?;
    let picked = |cause: &Value| Value::from_iter(fields.iter().map(|name| cause[name].clone()));
    Ok(causes.iter().map(picked).collect())
}

fn check_ranking(server: &Server) -> Result<()> {
    let found = server.report(&[])?["slow_calls"].take();
    let truth = json!({ "calls": 7, "wall_ns": 4000 * MS, "causes": [
        { "service": "shop", "kind": "lock", "method": "shop.Ledger.post", "hosts": 1, "calls": 1,
          "wall_ns": 2000 * MS, "share": 0.5, "median_ns": 2000 * MS, "max_ns": 2000 * MS },
        { "service": "shop", "kind": "monitor", "method": "shop.Cache.get", "hosts": 2, "calls": 4,
          "wall_ns": 1500 * MS, "share": 0.375, "median_ns": 300 * MS, "max_ns": 900 * MS,
          "holder": { "thread": "refresher", "method": "shop.Cache.reload", "is_waker": false } },
        { "service": "batch", "kind": "file", "method": "shop.Import.read", "hosts": 1, "calls": 1,
          "wall_ns": 400 * MS, "share": 0.1, "median_ns": 400 * MS, "max_ns": 400 * MS,
          "median_at_least_ns": 400 * MS, "max_at_least_ns": 400 * MS, "peer": ODD_PEER },
        { "service": "batch", "kind": "run_queue", "hosts": 1, "calls": 1,
          "wall_ns": 100 * MS, "share": 0.025, "median_ns": 100 * MS, "max_ns": 100 * MS },
    ]});
    ensure!(found == truth, "{found:#}");
    let words = server.fleet(&["report"])?.success()?.stdout;
    let monitor = "shop 2 37.5% 4 300 ms 900 ms waiting for a monitor in shop.Cache.get \
                   (held by refresher in shop.Cache.reload)";
    let plain = words.split_whitespace().collect::<Vec<_>>().join(" ");
    ensure!(plain.contains(monitor) && plain.contains("7 that ended, 4.00 s in all"), "{words}");
    ensure!(plain.contains("1 ≥ 400 ms ≥ 400 ms waiting for a file"), "{words}");
    ensure!(words.contains("(/tmp/it's") && !words.contains('\x1b'), "{words:?}");
    Ok(())
}

fn check_filters(server: &Server) -> Result<()> {
    let periods = causes(server, &["--by", "time", "--step", "1m", "--top", "1"], &["time"])?;
    let later = periods[1][0].as_str().with_context(|| periods.to_string())?;
    ensure!(later.ends_with("2:00Z") && periods[2].is_null(), "{periods}");
    for (options, truth) in [
        (&["--service", "b*"][..], json!([["file", 0.8], ["run_queue", 0.2]])),
        (&["--jvm-user", "guest", "--top", "1"], json!([["file", 0.8]])),
        (&["--host", "web-1"], json!([["monitor", 1.0]])),
        // It is neither the call's method nor its cause's.
        (&["--method", "*.Cart.checkout"], json!([["monitor", 1.0]])),
        (&["--method", "' OR '1'='1"], json!([])),
        (&["--since", later], json!([["lock", 1.0]])),
        (&["--until", later, "--top", "1"], json!([["monitor", 0.75]])),
    ] {
        let found = causes(server, options, &["kind", "share"])?;
        ensure!(found == truth, "{options:?} gave {found}");
    }
    let by_host = causes(server, &["--by", "host", "--method", "*.Tax.of"], &["host", "calls"])?;
    ensure!(by_host == json!([["web-1", 2], ["web-0", 2]]), "{by_host}");
    // No sample or timed call has this method.
    let words = server.fleet(&["report", "--by", "method", "--method", "*.post"])?.success()?;
    ensure!(words.stdout.contains("a lock in shop.Ledger.post"), "{}", words.stdout);
    Ok(())
}

fn check_rows(server: &Server) -> Result<()> {
    let row = server.sql(
        "SELECT thread, method, exit, wall_min_ns, wall_max_ns, cpu_ns, cause_line, holder_role, \
         end_unix_ns % 600000000000 FROM trace4j.slow_calls FINAL WHERE wall_ns = 900000000",
    )?;
    let truth = "worker\tshop.Server.handle\treturn\t899000000\t901000000\t10000000\t40\twaker";
    ensure!(row == format!("{truth}\t1900000000"), "{row}");
    let row = server.sql(
        "SELECT namespace, pod, trace_id, endpoint, context_keys, context_values \
         FROM trace4j.slow_calls FINAL WHERE wall_ns = 900000000",
    )?;
    ensure!(
        row == format!("prod\tshop-web-1\t{:032x}\tGET /cart\t['tenant']\t['acme']", 900),
        "{row}"
    );
    for table in ["invocations", "methods", "jvms"] {
        let pods = server.number(&format!(
            "SELECT uniqExact(pod) FROM trace4j.{table} FINAL WHERE namespace = 'prod'"
        ))?;
        ensure!(pods == 2.0, "{table} has {pods} pods");
    }
    let call = "java.lang.Thread.run;shop.Server.handle";
    let cause = format!("{call};shop.Cart.checkout;shop.Cache.get");
    for (column, truth) in [("stack", call), ("cause_stack", &cause)] {
        let hash = server.sql(&format!(
            "SELECT any({column}) FROM trace4j.slow_calls WHERE cause_kind = 'monitor'"
        ))?;
        let path = server.sql(&format!(
            "SELECT any(arrayStringConcat(methods, ';')) FROM trace4j.stacks WHERE stack = {hash}"
        ))?;
        ensure!(path == truth, "{column} is {path}");
    }
    Ok(())
}

fn ensure_the_rest_arrives(server: &Server, folder: &TempDir) -> Result<()> {
    server.ship(folder.path())?.success()?;
    let report = server.report(&["--by", "method"])?;
    ensure!(report["groups"][0]["timed"] == 12 && report["slow_calls"].is_null(), "{report}");
    let words = server.fleet(&["report"])?.success()?.stdout;
    ensure!(words.contains("keep no slow calls"), "{words}");
    Ok(())
}

pub fn from_the_first_schema(server: &Server) -> Result<()> {
    bounds::create_first_schema(server)?;
    let folder = fleet()?;
    ensure_the_rest_arrives(server, &folder)?;
    server.fleet(&["init"])?.success()?;
    ensure!(causes(server, &[], &[])? == json!([]));
    server.sql("SYSTEM STOP MERGES")?;
    for _ in 0..2 {
        server.ship(folder.path())?.success()?;
    }
    ensure!(server.number("SELECT count() FROM trace4j.slow_calls")? == 2.0 * 7.0);
    check_ranking(server)?;
    check_filters(server)?;
    check_rows(server)
}

pub fn on_shards() -> Result<()> {
    let shards = Server::two_shards()?;
    Server::init_cluster(&shards)?;
    for shard in &shards {
        shard.sql("DROP TABLE trace4j.slow_calls")?;
        shard.sql("DROP TABLE trace4j.slow_calls_local")?;
    }
    let folder = fleet()?;
    ensure_the_rest_arrives(&shards[0], &folder)?;
    let of_one = shards[0].fleet(&["init", "--cluster", super::CLUSTER])?;
    ensure_refused(of_one, "--url for each server")?;
    Server::init_cluster(&shards)?;
    for shard in &shards {
        shard.ship(folder.path())?.success()?;
    }
    check_ranking(&shards[1])
}
