//! Recordings of many hosts in ClickHouse. `docs/fleet.md` describes the tables.
//!
//! A row's key follows from its recording alone, and every table keeps one row for each key. So a
//! recording may be sent any number of times, whole or in part, and still counts once.

mod admin;
mod client;
mod query;
mod report;
mod schema;
mod server;
mod ship;
mod slow;
mod sql;
mod summary;
mod wire;

pub use admin::{Change, init, init_script, prune};
pub use client::Client;
pub use query::{Dimension, MIN_HOSTS_COMPARED, Query, Rank};
pub(crate) use report::whole_overhead;
pub use report::{Group, Keys, Report};
pub use server::{Secret, Server, Url};
pub use ship::Shipper;
pub(crate) use slow::SlowCalls;
pub use sql::Name;
