//! A made-up recording of two JVMs, with known answers.
//!
//! A request comes every 10 ms. `checkout` calls `price` and then `save`, which waits. `price` is
//! slow in every twentieth request, and in the second half of the run `save` takes twice as long.

use trace4j::analysis::synthetic::{MS, START_NS, Synthetic, US};
use trace4j::recording::*;

pub const HOSTILE: &str = "</script><img src=x onerror=alert`1`>";

const HANDLER: &str = "~java.lang.Thread.run:840;+shop.Server.handle:31";

pub fn shop(requests: u64) -> Synthetic {
    let header = Header { counters: vec!["page-faults".into()], ..Synthetic::header() };
    let mut made = Synthetic::with_header(header);
    for request in 0..requests {
        checkout(&mut made, request, request >= requests / 2);
    }
    let jvm = made.jvm;
    made.push(Record::GcPause(GcPause {
        jvm,
        start_ns: START_NS + 29 * MS,
        duration_ns: 500 * US,
    }));
    let (method, inlined) = (made.method("shop.Cart.price"), vec![made.method("shop.Tax.rate")]);
    let (tier, time_ns) = (Tier::C2, Some(START_NS + 15 * MS));
    let (compile_id, osr, size_bytes) = (7, false, 640);
    let code = Compilation { jvm, compile_id, method, tier, osr, time_ns, size_bytes, inlined };
    made.push(Record::Compilation(code));
    made.use_thread_as("GC Thread#0", ThreadRole::Gc);
    made.samples(START_NS + 100 * MS, 10, "%G1ParScanThreadState::trim_queue");
    other_jvm(&mut made);
    made
}

fn checkout(made: &mut Synthetic, request: u64, is_late: bool) {
    let start_ns = START_NS + request * 10 * MS;
    let is_slow = request % 20 == 7;
    let price_ns = if is_slow { 6 * MS } else { 200 * US + request % 10 * 10 * US };
    let save_ns = if is_late { 2 * MS } else { MS };
    let at = |line: u32, callee: &str| format!("{HANDLER};shop.Cart.checkout:{line};{callee}");
    let mut call = |path: &str, start_ns, wall_ns, cpu_ns, bytes| Invocation {
        cpu_ns,
        alloc_bytes: Some(bytes),
        counters: vec![bytes / 100],
        ..made.call(path, start_ns, wall_ns)
    };
    let (whole_ns, save_start_ns) = (price_ns + save_ns + 100 * US, start_ns + 50 * US + price_ns);
    let calls = vec![
        call(
            &format!("{HANDLER};shop.Cart.checkout"),
            start_ns,
            whole_ns,
            whole_ns - save_ns,
            1000,
        ),
        call(&at(12, "shop.Cart.price"), start_ns + 20 * US, price_ns, price_ns, 600),
        call(&at(14, "^shop.Orders.save"), save_start_ns, save_ns, 0, 300),
    ];
    for call in calls {
        // Windows of the second half see one call in three.
        let unwatched_before_ns = if is_late { 2 * call.wall_ns } else { 0 };
        let window = made.window_of(vec![call]);
        let selection = Selection::Named { unwatched_before_ns };
        made.push(Record::Window(Window { selection, ..window }));
    }
    made.wait(save_start_ns, save_ns, &at(14, "^shop.Orders.save:55;java.lang.Object.wait"));
    let leaf =
        if request % 4 == 3 { "shop.Cart.price:80" } else { "shop.Cart.price:77;+shop.Tax.rate:5" };
    made.samples(start_ns + 100 * US, 1, &at(12, leaf));
}

/// Hostile names, an unfinished call that overlaps another, and calls that need a caveat.
fn other_jvm(made: &mut Synthetic) {
    made.use_jvm(77, HOSTILE);
    made.use_thread(HOSTILE);
    let path = format!("other.Main.main:1;{HOSTILE}");
    made.samples(START_NS, 5, &path);
    let lost = Invocation { exit: Exit::Unfinished, ..made.call(&path, START_NS, 30 * MS) };
    let slowed =
        Invocation { flags: Flags::SLOWED_IO, ..made.call(&path, START_NS + 29 * MS, 2 * MS) };
    made.window(vec![lost, slowed]);
    made.calls("other.Main.main:2;other.Tiny.get", START_NS + 40 * MS, &[300; 30]);
}
