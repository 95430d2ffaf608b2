//! The slow calls in `trace4j fleet report`.

use trace4j_reading::commands::page::{Page, Row, Table, Tone};

use crate::analysis::slow::Length;
use crate::fleet::{Dimension, Query, SlowCalls};
use crate::text::{duration, percent};

pub(super) fn write(page: &mut Page, slow: Option<&SlowCalls>, query: &Query) {
    let Some(slow) = slow else {
        page.blank();
        let words = "These tables keep no slow calls: run `trace4j fleet init` to upgrade them.";
        return page.say("", Tone::Faint, words);
    };
    if slow.causes.is_empty() {
        return;
    }
    let about = format!("{} that ended, {} in all", slow.calls, duration(slow.wall_ns as f64));
    page.heading("Slow calls", &about);
    let keys = ["time", "service", "user", "host", "container", "jdk"];
    let figures = ["hosts", "share", "calls", "median", "max", "cause"];
    let mut table = Table::new(&[keys, figures].concat(), &["max", "hosts"]);
    let counts_hosts = !query.by.contains(&Dimension::Host);
    let within = |method: &str| match method {
        "" => String::new(),
        method => format!(" in {}", page.name(method)),
    };
    for cause in &slow.causes {
        let keys = &cause.keys;
        let labels =
            [&keys.time, &keys.service, &keys.user, &keys.host, &keys.container, &keys.jdk];
        let mut cells = Vec::from(labels.map(|label| label.clone().unwrap_or_default()));
        cells.extend([
            if counts_hosts { cause.hosts.to_string() } else { String::new() },
            percent(cause.share),
            cause.calls.to_string(),
            Length { likeliest_ns: cause.median_ns, at_least_ns: cause.median_at_least_ns }
                .in_words(),
            Length { likeliest_ns: cause.max_ns, at_least_ns: cause.max_at_least_ns }.in_words(),
        ]);
        let remark = match &cause.holder {
            Some(holder) => {
                let verb = if holder.is_waker { "woken" } else { "held" };
                format!("({verb} by {}{})", holder.thread, within(&holder.method))
            }
            None if cause.peer.is_empty() => String::new(),
            None => format!("({})", cause.peer),
        };
        let place = within(keys.method.as_deref().unwrap_or_default());
        table.push(Row { remark, ..Row::new(cells, format!("{}{place}", cause.kind_in_words())) });
    }
    page.table(&table);
}
