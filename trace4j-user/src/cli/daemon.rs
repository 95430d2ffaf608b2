//! `trace4j daemon`

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;

use crate::daemon::{self, Config, DEFAULT_CONFIG_PATH};

#[derive(clap::Args)]
pub struct Daemon {
    /// The configuration [default: /etc/trace4j/daemon.toml, if there is one]
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Check the configuration and the files that it names, say what it means, and exit
    #[arg(long)]
    check: bool,
}

impl Daemon {
    pub fn run(self) -> Result<ExitCode> {
        let usual = Path::new(DEFAULT_CONFIG_PATH);
        // A file that may be there, but cannot be seen, must not pass for the defaults.
        let path = self.config.as_deref().or(usual.try_exists().unwrap_or(true).then_some(usual));
        let config = path.map(Config::load).transpose()?.unwrap_or_default();
        if self.check {
            writeln!(io::stdout(), "{}", crate::text::printable(&daemon::check(&config)?))?;
        } else {
            daemon::run(&config)?;
        }
        Ok(ExitCode::SUCCESS)
    }
}
