//! The tables, and the statements that create them.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::client::Client;
use super::sql::{Name, literal};

/// Raised whenever an older or newer trace4j would misread or miswrite the tables.
const SCHEMA_VERSION: u32 = 1;

/// The first release with all that is used beyond 18.16: TTL, codecs and synced inserts.
const FIRST_CURRENT_RELEASE: u32 = 21;

/// Text with few distinct values, which current engines store in a dictionary.
const LABEL: &str = "LowCardinality(String)";
const TIME: &str = "DateTime('UTC')";

/// A figure such as an end of an interval, which is negative where it is not known.
const BOUND: &str = "Float64 DEFAULT -1";
pub(super) const NO_BOUND: f64 = -1.0;

type Column = (&'static str, &'static str);

pub(super) struct Table {
    pub name: &'static str,
    origin: &'static [Column],
    own: &'static [Column],
    /// Added since the first release, and filled in by default. So older daemons still write the
    /// table, and newer ones leave these out until `init` has added them. One value
    /// fills each group.
    added: &'static [&'static [Column]],
    /// The sorting key, which is also a row's identity.
    key: &'static str,
    is_detail: bool,
}

const FROM_JVM: &[Column] = &[
    ("time", TIME),
    ("host", LABEL),
    ("user", LABEL),
    ("service", LABEL),
    ("container", LABEL),
    ("jdk", LABEL),
    ("pid", "UInt32"),
    ("recording", "UInt64"),
    ("jvm", "UInt32"),
];

const POD: &[Column] =
    &[("namespace", LABEL), ("workload", LABEL), ("pod", LABEL), ("container_name", LABEL)];

const REQUEST: &[Column] = &[
    ("trace_id", "String"),
    ("span_id", "String"),
    ("endpoint", "String"),
    ("context_keys", "Array(String)"),
    ("context_values", "Array(String)"),
];

pub(super) const INVOCATIONS: Table = Table {
    name: "invocations",
    origin: FROM_JVM,
    own: &[
        ("ordinal", "UInt32"),
        ("tid", "UInt32"),
        ("thread", LABEL),
        ("method", LABEL),
        ("descriptor", LABEL),
        ("tier", LABEL),
        ("start_unix_ns", "UInt64"),
        ("wall_ns", "UInt64"),
        ("cpu_ns", "UInt64"),
        ("alloc_bytes", "Int64"),
        ("gc_pause_ns", "UInt64"),
        ("counter_names", "Array(String)"),
        ("counter_values", "Array(UInt64)"),
        ("weight", "Float64"),
        ("window_id", "UInt64"),
        ("exit", LABEL),
        ("slowed", "UInt8"),
        ("stack", "UInt64"),
    ],
    added: &[POD, REQUEST],
    key: "service, method, host, toStartOfMinute(time), recording, ordinal",
    is_detail: true,
};

pub(super) const SAMPLES: Table = Table {
    name: "samples",
    origin: FROM_JVM,
    own: &[
        ("time_unix_ns", "UInt64"),
        ("tid", "UInt32"),
        ("thread", LABEL),
        ("method", LABEL),
        ("cpu_ns", "UInt64"),
        ("stack", "UInt64"),
    ],
    added: &[POD],
    key: "service, host, time, recording, jvm, time_unix_ns, tid",
    is_detail: true,
};

pub(super) const STACKS: Table = Table {
    name: "stacks",
    origin: &[("time", TIME), ("host", LABEL), ("user", LABEL)],
    own: &[("stack", "UInt64"), ("methods", "Array(String)"), ("lines", "Array(UInt32)")],
    added: &[],
    // With the user, so that a path made to collide with another's cannot take its place.
    key: "time, user, stack",
    is_detail: true,
};

pub(super) const METHODS: Table = Table {
    name: "methods",
    origin: FROM_JVM,
    own: &[
        ("method", LABEL),
        ("descriptor", LABEL),
        ("self_cpu_ns", "UInt64"),
        ("total_cpu_ns", "UInt64"),
        ("timed", "UInt64"),
        ("slowed", "UInt64"),
        ("unfinished", "UInt64"),
        ("calls", "Float64"),
        ("wall_sum_ns", "Float64"),
        ("wall_max_ns", "UInt64"),
        ("alloc_calls", "Float64"),
        ("alloc_sum_bytes", "Float64"),
        ("bucket_ns", "Array(UInt64)"),
        ("bucket_calls", "Array(Float64)"),
    ],
    added: &[&[("calls_low", BOUND)], &[("calls_high", BOUND)], POD],
    key: "time, service, method, descriptor, host, recording, jvm",
    is_detail: false,
};

pub(super) const JVMS: Table = Table {
    name: "jvms",
    origin: FROM_JVM,
    own: &[
        ("main_class", LABEL),
        ("traced_ns", "UInt64"),
        ("overhead_ns", "UInt64"),
        ("overhead_basis_ns", "UInt64"),
        ("loss_reasons", "Array(String)"),
        ("loss_counts", "Array(UInt64)"),
    ],
    added: &[POD, &[("whole_overhead_ns", BOUND)]],
    key: "time, service, host, recording, jvm",
    is_detail: false,
};

/// The first release lacks it, so it is written and read only where it [exists](Table::exists).
pub(super) const SLOW_CALLS: Table = Table {
    name: "slow_calls",
    origin: FROM_JVM,
    own: &[
        ("end_unix_ns", "UInt64"),
        ("tid", "UInt32"),
        ("thread", LABEL),
        ("method", LABEL),
        ("wall_ns", "UInt64"),
        ("wall_min_ns", "UInt64"),
        ("wall_max_ns", "Int64"),
        ("cpu_ns", "UInt64"),
        ("exit", LABEL),
        ("cause_kind", LABEL),
        ("cause_method", LABEL),
        ("cause_line", "UInt32"),
        ("holder_role", LABEL),
        ("holder_thread", LABEL),
        ("holder_method", LABEL),
        ("peer", "String"),
        ("stack", "UInt64"),
        ("cause_stack", "UInt64"),
        ("seen_methods", "Array(String)"),
    ],
    added: &[POD, REQUEST],
    key: "time, service, host, recording, jvm, tid, end_unix_ns",
    is_detail: false,
};

pub(super) const TABLES: [&Table; 6] =
    [&INVOCATIONS, &SAMPLES, &STACKS, &METHODS, &JVMS, &SLOW_CALLS];

impl Table {
    /// `has_groups` says which of the added groups to include.
    pub(super) fn columns(&self, has_groups: &[bool]) -> impl Iterator<Item = &Column> {
        let added = self.added.iter().zip(has_groups).filter(|(_, has)| **has);
        self.origin.iter().chain(self.own).chain(added.flat_map(|(group, _)| *group))
    }

    fn added(&self) -> impl Iterator<Item = &'static Column> + use<> {
        self.added.iter().copied().flatten()
    }

    pub(super) fn exists(&self, client: &Client) -> Result<bool> {
        Ok(!column_names(client, self.name)?.is_empty())
    }

    /// Whether a server has each group of columns that was added since the first release.
    pub(super) fn has_groups(&self, client: &Client) -> Result<Vec<bool>> {
        if self.added.is_empty() {
            return Ok(Vec::new());
        }
        let present = column_names(client, self.name)?;
        let has = |column: &Column| present.iter().any(|name| name == column.0);
        Ok(self.added.iter().map(|group| group.iter().all(has)).collect())
    }

    pub(super) fn is_upgraded(&self, client: &Client) -> Result<bool> {
        Ok(!self.has_groups(client)?.contains(&false))
    }

    /// The statements that add them to the table of this name, if it exists. ClickHouse 18.16 has
    /// no `ADD COLUMN IF NOT EXISTS`, so the server is asked first.
    fn upgrade(&self, client: &Client, name: &str, engine: Engine) -> Result<Vec<String>> {
        let add = |column| {
            format!("ALTER TABLE {} ADD COLUMN {}", client.table(name), define(column, engine))
        };
        let present = column_names(client, name)?;
        let is_missing = |column: &&Column| present.iter().all(|name| name != column.0);
        Ok(self.added().filter(|it| !present.is_empty() && is_missing(it)).map(add).collect())
    }
}

fn column_names(client: &Client, table: &str) -> Result<Vec<String>> {
    #[derive(Deserialize)]
    struct Row {
        name: String,
    }
    let rows: Vec<Row> = client.look_up(&format!(
        "SELECT name FROM system.columns WHERE database = {} AND table = {}",
        client.database().literal(),
        literal(table),
    ))?;
    Ok(rows.into_iter().map(|row| row.name).collect())
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Engine {
    Old,
    Current,
}

impl Engine {
    pub(super) fn of(client: &Client) -> Result<Self> {
        #[derive(Deserialize)]
        struct Row {
            release: String,
        }
        let rows: Vec<Row> = client.look_up("SELECT version() AS release")?;
        let major = rows.first().and_then(|row| row.release.split('.').next()?.parse::<u32>().ok());
        let major = major.with_context(|| format!("{} is not ClickHouse", client.url()))?;
        Ok(if major >= FIRST_CURRENT_RELEASE { Self::Current } else { Self::Old })
    }
}

/// How a database was set up, as the last row of its `schema` table says.
#[derive(Clone, PartialEq, Deserialize)]
pub(super) struct Layout {
    pub version: u32,
    /// Counts the changes of the layout.
    pub revision: u32,
    /// Empty on a single server.
    pub cluster: String,
    pub retention_days: u32,
    pub detail_retention_days: u32,
}

impl Layout {
    pub(super) fn new(cluster: Option<&Name>, retention_days: u32, detail_days: u32) -> Self {
        Self {
            version: SCHEMA_VERSION,
            revision: 1,
            cluster: cluster.map(Name::to_string).unwrap_or_default(),
            retention_days,
            detail_retention_days: detail_days,
        }
    }

    pub(super) fn find(client: &Client) -> Result<Option<Self>> {
        let database = client.database().literal();
        let exists = format!(
            "SELECT name FROM system.tables WHERE database = {database} AND name = 'schema'"
        );
        if client.look_up::<serde::de::IgnoredAny>(&exists)?.is_empty() {
            return Ok(None);
        }
        let latest =
            format!("SELECT * FROM {} ORDER BY revision DESC LIMIT 1", client.table("schema"));
        let layout: Option<Self> = client.look_up(&latest)?.pop();
        let version = layout.as_ref().map_or(SCHEMA_VERSION, |layout| layout.version);
        ensure!(
            version == SCHEMA_VERSION,
            "database {} at {} has schema version {version}, and this trace4j knows {SCHEMA_VERSION}",
            client.database(),
            client.url(),
        );
        Ok(layout)
    }

    pub(super) fn require(client: &Client) -> Result<Self> {
        Self::find(client)?.with_context(|| {
            let (database, url) = (client.database(), client.url());
            format!("{url} has no trace4j tables in database {database}: run `trace4j fleet init`")
        })
    }

    pub(super) fn days_kept(&self, table: &Table) -> u32 {
        if table.is_detail { self.detail_retention_days } else { self.retention_days }
    }

    /// The name of the table that holds one server's rows.
    pub(super) fn stored(&self, table: &Table) -> String {
        format!("{}{}", table.name, if self.cluster.is_empty() { "" } else { "_local" })
    }

    /// Statements that may be run again: they create what is missing and set the retention.
    pub(super) fn statements(&self, client: &Client, engine: Engine) -> Result<Vec<String>> {
        let database = client.database();
        let mut all = vec![format!("CREATE DATABASE IF NOT EXISTS {}", database.identifier())];
        for table in TABLES {
            let stored = client.table(&self.stored(table));
            all.push(create(&stored, table, engine));
            all.extend(table.upgrade(client, &self.stored(table), engine)?);
            if engine == Engine::Current {
                let days = self.days_kept(table);
                // By the day, so that a stack lasts as long as the rows that refer to it.
                all.push(format!("ALTER TABLE {stored} MODIFY TTL toDate(time) + {}", days + 1));
            }
            if !self.cluster.is_empty() {
                // A host's rows always meet on one shard, where their copies can be told apart.
                all.push(format!(
                    "CREATE TABLE IF NOT EXISTS {} AS {stored}\n\
                     ENGINE = Distributed({}, {}, {}, cityHash64(host))",
                    client.table(table.name),
                    literal(&self.cluster),
                    database.literal(),
                    literal(&self.stored(table)),
                ));
                all.extend(table.upgrade(client, table.name, engine)?);
            }
        }
        let schema = client.table("schema");
        all.push(format!(
            "CREATE TABLE IF NOT EXISTS {schema} (version UInt32, revision UInt32, cluster String, \
             retention_days UInt32, detail_retention_days UInt32)\n\
             ENGINE = ReplacingMergeTree ORDER BY revision"
        ));
        // Last, because daemons start to ship once they see it.
        let Self { version, revision, cluster, retention_days, detail_retention_days } = self;
        all.push(format!(
            "INSERT INTO {schema} VALUES \
             ({version}, {revision}, {}, {retention_days}, {detail_retention_days})",
            literal(cluster),
        ));
        Ok(all)
    }
}

fn define(&(name, kind): &Column, engine: Engine) -> String {
    match engine {
        Engine::Old => format!("{name} {}", if kind == LABEL { "String" } else { kind }),
        Engine::Current if name.ends_with("unix_ns") || name == "ordinal" => {
            format!("{name} {kind} CODEC(Delta, ZSTD)")
        }
        Engine::Current => format!("{name} {kind} CODEC(ZSTD)"),
    }
}

fn create(name: &str, table: &Table, engine: Engine) -> String {
    let all = vec![true; table.added.len()];
    let columns = table.columns(&all).map(|column| format!("  {}", define(column, engine)));
    let columns = columns.collect::<Vec<_>>().join(",\n");
    let settings = match engine {
        Engine::Old => "",
        Engine::Current => {
            "\nSETTINGS ttl_only_drop_parts = 1, fsync_after_insert = 1, fsync_part_directory = 1"
        }
    };
    format!(
        "CREATE TABLE IF NOT EXISTS {name} (\n{columns}\n)\n\
         ENGINE = ReplacingMergeTree PARTITION BY toYYYYMMDD(time) ORDER BY ({}){settings}",
        table.key,
    )
}
