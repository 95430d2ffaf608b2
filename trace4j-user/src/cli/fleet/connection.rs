//! The options with which every `fleet` command finds its servers.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};

use crate::daemon::{Config, DEFAULT_CONFIG_PATH};
use crate::fleet::{Client, Name, Secret, Server, Url};
use crate::text::say;

const PASSWORD_VARIABLE: &str = "TRACE4J_CLICKHOUSE_PASSWORD";

#[derive(clap::Args)]
#[command(next_help_heading = "The server")]
pub struct Connection {
    /// ClickHouse's HTTP interface, like https://HOST:8443 [default: the daemon's]
    // Parsed later, because clap's message would repeat a URL with a password in it.
    #[arg(long)]
    url: Vec<String>,
    /// [default: trace4j]
    #[arg(long, value_name = "NAME")]
    database: Option<Name>,
    /// [default: default]
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// A file with the password [default: $TRACE4J_CLICKHOUSE_PASSWORD]
    #[arg(long, value_name = "FILE")]
    password_file: Option<PathBuf>,
    /// Trust the certificates in this PEM file instead of the system's
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// Take what is not given here from this configuration of the daemon
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl Connection {
    pub fn one(&self) -> Result<Client> {
        ensure!(self.url.len() <= 1, "give one --url: any server of a cluster answers for all");
        Ok(self.all()?.remove(0))
    }

    /// At least one.
    pub fn all(&self) -> Result<Vec<Client>> {
        let urls =
            self.url.iter().map(|url| url.parse().map_err(|error| anyhow!("--url: {error}")));
        let mut urls: Vec<Url> = urls.collect::<Result<_>>()?;
        let mut server = match (&self.config, urls.first()) {
            (Some(path), _) => configured(path)?,
            (None, Some(url)) => Server::at(url.clone()),
            (None, None) => configured(Path::new(DEFAULT_CONFIG_PATH)).context("give --url")?,
        };
        if urls.is_empty() {
            urls.push(server.url.clone());
        }
        let variable =
            std::env::var(PASSWORD_VARIABLE).ok().filter(|_| self.password_file.is_none());
        // The configured password belongs to the configured user.
        if self.user.is_some() || self.password_file.is_some() || variable.is_some() {
            server.password = variable.map(Secret::new);
            server.password_file = self.password_file.clone();
        }
        server.user = self.user.clone().or(server.user);
        server.database = self.database.clone().unwrap_or(server.database);
        server.ca_file = self.ca_file.clone().or(server.ca_file);
        let connect = |url| {
            let server = Server { url, ..server.clone() };
            server.warning().inspect(|warning| say(warning));
            Client::new(&server)
        };
        urls.into_iter().map(connect).collect()
    }
}

fn configured(path: &Path) -> Result<Server> {
    let server = Config::load(path)?.clickhouse;
    server.with_context(|| format!("{} has no [clickhouse] table", path.display()))
}
