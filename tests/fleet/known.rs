//! Recordings of a small fleet whose every figure is known, and what reports on them must say.

use std::path::Path;
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tempfile::TempDir;
use trace4j::analysis::synthetic::{MS, SECOND, START_NS, Synthetic, US};
use trace4j::recording::{
    Exit, Header, Invocation, Jvm, Loss, OtherCosts, Overhead, Record, Selection,
};

use super::servers::Server;
use crate::support::ensure_close;

pub const HOSTS: u64 = 6;
const SLOW_HOST: u64 = 4;
const TAIL_HOST: u64 = 1;
const CHECKOUT: &str = "shop.Cart.checkout";

/// Breaks any statement, pattern or terminal that does not keep it as text.
const ODD_METHOD: &str = "x.O'Neil$1.a\\b\t%_é`\x1b[2J' OR '1'='1";
const ODD_SERVICE: &str = "it's\\'; DROP TABLE trace4j.methods; --";

/// A recording that begins on a whole ten minutes, at least this long ago.
pub fn recording(host: &str, age_seconds: u64) -> Synthetic {
    let start_seconds = UNIX_EPOCH.elapsed().unwrap().as_secs() - age_seconds;
    Synthetic::with_header(Header {
        run: fastrand::u64(..),
        host: host.into(),
        start_unix_ns: (start_seconds - start_seconds % 600) * SECOND,
        ..Synthetic::header()
    })
}

pub fn use_service(made: &mut Synthetic, service: &str, user: &str) {
    let (service, user) = (service.into(), user.into());
    made.jvm = made.writer.jvm(Jvm { pid: 7, attached_ns: 1, service, user, ..Jvm::default() });
    made.use_thread("worker");
}

/// In one window, so that each call stands for `weight`.
fn weighted_calls(made: &mut Synthetic, path: &str, from_ns: u64, walls_ns: &[u64], weight: u32) {
    // They mostly wait, or they would have more CPU time than the samples allow.
    let call = |ns: &u64| Invocation { cpu_ns: ns / 100, ..made.call(path, from_ns, *ns) };
    let calls = walls_ns.iter().map(call).collect();
    let mut window = made.window_of(calls);
    window.selection = Selection::Named { unwatched_before_ns: 0 };
    window.untimed_calls = (weight - 1) * walls_ns.len() as u32;
    made.push(Record::Window(window));
}

/// On each host `checkout` has 1,000 timed calls of about 1 ms that stand for ten each, and two
/// minutes later 1,000 of about 2 ms that stand for themselves.
pub fn fleet() -> Result<TempDir> {
    let folder = tempfile::tempdir()?;
    for host in 0..HOSTS {
        let mut made = recording(&format!("web-{host}"), 600);
        use_service(&mut made, "shop", "www-data");
        let path = format!("shop.Main.run:3;{CHECKOUT}");
        let pace = if host == SLOW_HOST { 3000 } else { 1000 + host };
        weighted_calls(&mut made, &path, START_NS, &[pace * US; 1000], 10);
        let mut later_ns = [2 * pace * US; 1000];
        later_ns[..200].fill(if host == TAIL_HOST { 50 * MS } else { 2 * pace * US });
        weighted_calls(&mut made, &path, START_NS + 120 * SECOND, &later_ns, 1);
        // It differs on every host, so no host is the odd one.
        made.calls("shop.Cart.load", START_NS, &[(1 + 2 * host) * 100 * US; 200]);
        // One host is far slower, but has too few calls to tell.
        let rare_calls = if host == 0 { vec![9 * MS; 5] } else { vec![10 * US; 200] };
        made.calls("shop.Cart.rare", START_NS, &rare_calls);
        let mut unfinished = made.call(&path, START_NS, 9 * SECOND);
        (unfinished.exit, unfinished.cpu_ns) = (Exit::Unfinished, 0);
        made.window(vec![unfinished]);
        made.samples(START_NS, 300, &format!("{path}:10;%memcpy"));
        made.samples(START_NS + 10 * SECOND, 100, &format!("{path}:11;{CHECKOUT};+shop.Tax.of:5"));
        let (jvm, interval_ns) = (made.jvm, SECOND);
        made.push(Record::Overhead(Overhead {
            jvm,
            interval_ns,
            traps_ns: 5 * MS,
            ..Overhead::default()
        }));
        made.writer.push_other_costs(OtherCosts {
            jvm,
            loader_ns: 3 * MS,
            ..OtherCosts::default()
        });
        made.push(Record::Loss(Loss { jvm: None, reason: "samples".into(), count: 2 }));
        made.save(&folder.path().join(format!("{host}.t4j")));
    }
    let mut made = recording("odd", 600);
    use_service(&mut made, ODD_SERVICE, "guest");
    made.calls(&format!("shop.Main.run:3;{ODD_METHOD}"), START_NS, &[MS; 3]);
    made.save(&folder.path().join("odd.t4j"));
    Ok(folder)
}

/// A recording of about 30 MB of rows, with this many invocations and samples.
pub const LARGE_ROWS: u64 = 100_000;

pub fn save_large(host: &str, path: &Path) {
    let mut made = recording(host, 600);
    for part in 0..LARGE_ROWS / 100 {
        let path = format!("app.Main.run:{part};app.Work.step{}", part % 50);
        let from_ns = START_NS + part * SECOND;
        made.calls(&path, from_ns, &[(); 100].map(|()| fastrand::u64(US..MS)));
        made.samples(from_ns, 100, &path);
    }
    made.save(path);
}

fn list<'a>(report: &'a Value, name: &str) -> Result<&'a [Value]> {
    Ok(report[name].as_array().with_context(|| format!("no {name} in {report}"))?)
}

fn ensure_figures(group: &Value, figures: &[(&str, f64)]) -> Result<()> {
    figures.iter().try_for_each(|(name, truth)| {
        let measured = group[name].as_f64().with_context(|| format!("no {name} in {group}"))?;
        // Percentiles are rounded to their bucket.
        let share = if name.starts_with('p') || name.ends_with("l_ns") { 0.008 } else { 1e-6 };
        ensure_close(name, measured, *truth, share)
    })
}

/// Checks everything that a server must say once it has [`fleet`].
pub fn check_reports(server: &Server) -> Result<()> {
    check_groups(server)?;
    check_outliers(server)?;
    check_rows(server)?;
    check_users(server)?;
    check_text_stays_text(server)
}

fn check_users(server: &Server) -> Result<()> {
    let report = server.report(&["--by", "user", "--jvm-user", "guest"])?;
    let [guest] = list(&report, "groups")? else { anyhow::bail!("not one user: {report}") };
    ensure!(guest["user"] == "guest" && guest["timed"] == 3, "{guest}");
    // Both have this path, and neither's row replaces the other's.
    let users =
        "SELECT uniqExact(user) FROM trace4j.stacks FINAL WHERE methods = ['shop.Main.run']";
    ensure!(server.number(users)? == 2.0);
    Ok(())
}

fn check_groups(server: &Server) -> Result<()> {
    let report = server.report(&["--service", "shop"])?;
    ensure_figures(&report, &[("hosts", 6.0), ("overhead", 0.005), ("whole_overhead", 0.008)])?;
    let first = &list(&report, "groups")?[0];
    ensure!(first["method"] == CHECKOUT && first["service"] == "shop", "{report}");
    ensure_figures(first, &[("hosts", 6.0), ("timed", 12e3), ("calls", 66e3), ("max_ns", 50e6)])?;
    ensure_figures(first, &[("unfinished", 6.0)])?;
    ensure_figures(first, &[("self_cpu_ns", 18e9), ("total_cpu_ns", 24e9), ("p50_ns", 1.003e6)])?;

    let on_host = ["--host", "web-0", "--method", "*.checkout"];
    let report = server.report(&[&["--by", "host"], &on_host[..]].concat())?;
    // Unweighted, the mean would be 1.5 ms.
    let figures = [("mean_ns", 12e9 / 11e3), ("p50_ns", 1e6), ("p99_ns", 2e6)];
    ensure_figures(&list(&report, "groups")?[0], &figures)?;

    let report = server.report(&[&["--by", "time", "--step", "1m"], &on_host[..]].concat())?;
    let [first, second] = list(&report, "groups")? else { anyhow::bail!("periods of {report}") };
    ensure_figures(first, &[("calls", 10e3), ("p99_ns", 1e6)])?;
    ensure_figures(second, &[("calls", 1e3), ("p50_ns", 2e6)])?;
    let second_minute = second["time"].as_str().context("no time")?;
    ensure!(second_minute.ends_with("2:00Z"), "{report}");
    for (option, calls) in [("--since", 1e3), ("--until", 10e3)] {
        let report = server.report(&[&[option, second_minute], &on_host[..]].concat())?;
        ensure_figures(&list(&report, "groups")?[0], &[("calls", calls)])?;
    }

    let report = server.report(&["--by", "service", "--top", "1"])?;
    let [shop] = list(&report, "groups")? else { anyhow::bail!("not one line: {report}") };
    ensure!(shop.get("p50_ns").is_none(), "percentiles over all methods: {shop}");
    ensure_figures(shop, &[("self_cpu_ns", 24e9)])?;
    ensure_figures(&report, &[("lost", 12.0)])?;

    let report = server.report(&["--by", "method,time,host,jdk,container", "--sort", "p99"])?;
    let groups = list(&report, "groups")?;
    ensure!(groups[0]["host"] == "web-1" && groups[1]["method"] == "shop.Cart.rare", "{report}");
    Ok(())
}

fn check_outliers(server: &Server) -> Result<()> {
    let report = server.report(&[])?;
    let [slow, tail] = list(&report, "outliers")? else { anyhow::bail!("outliers of {report}") };
    ensure!(slow["host"] == "web-4" && slow["statistic"] == "p50", "{slow}");
    ensure!(tail["host"] == "web-1" && tail["statistic"] == "p99", "{tail}");
    ensure!(slow["method"] == CHECKOUT && tail["method"] == CHECKOUT);
    ensure_figures(slow, &[("typical_ns", 1.003e6), ("hosts", 6.0)])?;
    ensure!(list(&server.report(&["--host", "web-4"])?, "outliers")?.len() == 1);
    let words = server.fleet(&["report"])?.success()?.stdout;
    ensure!(words.lines().any(|line| line.contains("web-4") && line.contains("3.0×")), "{words}");
    Ok(())
}

fn check_rows(server: &Server) -> Result<()> {
    let calls = format!(
        "SELECT count(), round(sum(weight)), uniqExact(stack), any(thread), max(wall_ns) \
         FROM trace4j.invocations FINAL WHERE method = '{CHECKOUT}' AND exit = 'return'"
    );
    let answer = server.sql(&calls)?;
    ensure!(answer == "12000\t66000\t1\tworker\t50000000", "{answer}");
    // The query for a flame graph in docs/fleet.md.
    let answer = server.sql(
        "SELECT arrayStringConcat(methods, ';') AS path, sum(hits) AS samples
         FROM (SELECT user, stack, count() AS hits FROM trace4j.samples FINAL
               WHERE service = 'shop' AND time > now() - 3600 GROUP BY user, stack) AS s
         ANY LEFT JOIN (SELECT user, stack, methods FROM trace4j.stacks WHERE time > now() - 90000) AS p
         USING (user, stack) GROUP BY path ORDER BY samples DESC",
    )?;
    let callers = format!("shop.Main.run;{CHECKOUT}");
    let truth = format!("{callers};memcpy\t1800\n{callers};{CHECKOUT};shop.Tax.of\t600");
    ensure!(answer == truth, "{answer}");
    Ok(())
}

fn check_text_stays_text(server: &Server) -> Result<()> {
    for pattern in [ODD_METHOD, &format!("*{}", &ODD_METHOD[1..]), "*$1.a\\b*"] {
        let report = server.report(&["--service", ODD_SERVICE, "--method", pattern])?;
        let [group] = list(&report, "groups")? else { anyhow::bail!("{pattern} gave {report}") };
        ensure!(group["method"] == ODD_METHOD && group["service"] == ODD_SERVICE, "{group}");
    }
    for pattern in ["' OR '1'='1", "%", "shop.Cart.checkou.*", "shop*(", "\\"] {
        let report = server.report(&["--method", pattern])?;
        ensure!(list(&report, "groups")?.is_empty(), "{pattern} gave {report}");
    }
    let words = server.fleet(&["report", "--host", "odd"])?.success()?.stdout;
    ensure!(words.contains("O'Neil") && !words.contains(['\x1b', '\t']), "{words:?}");
    Ok(())
}
