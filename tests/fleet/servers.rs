//! Real ClickHouse servers on loopback, each with a folder and ports of its own.

use std::ffi::OsStr;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use tempfile::TempDir;

use crate::support::{
    Finished, Running, require_file, require_program, run, skip, trace4j, wait_until,
};

pub const USER: &str = "shipper";
pub const PASSWORD: &str = "s3cret: é?@/ 'x'";
pub const CLUSTER: &str = "fleet";

/// Ports that nothing listens on.
pub fn free_ports<const COUNT: usize>() -> Result<[u16; COUNT]> {
    let listeners = [(); COUNT].map(|()| TcpListener::bind("127.0.0.1:0"));
    let mut ports = [0; COUNT];
    for (port, listener) in ports.iter_mut().zip(listeners) {
        *port = listener?.local_addr()?.port();
    }
    Ok(ports)
}

/// A client that never asks a proxy, and takes any status.
pub fn http() -> ureq::Agent {
    ureq::Agent::config_builder().proxy(None).http_status_as_error(false).build().into()
}

pub struct Server {
    /// `None` while it is down.
    process: Option<Running>,
    command: Command,
    pub folder: TempDir,
    pub url: String,
    /// Served only by [`Server::with_tls`].
    pub tls_url: String,
}

impl Server {
    pub fn single() -> Result<Self> {
        Self::start(tempfile::tempdir()?, free_ports()?, |_| String::new())
    }

    pub fn two_shards() -> Result<[Self; 2]> {
        let [a, b, c, d, e, f] = free_ports()?;
        let shard = |port| {
            format!(
                "<shard><replica><host>127.0.0.1</host><port>{port}</port>\
                 <user>{USER}</user><password>{PASSWORD}</password></replica></shard>"
            )
        };
        let shards = shard(b) + &shard(e);
        let cluster = format!("<remote_servers><{CLUSTER}>{shards}</{CLUSTER}></remote_servers>");
        let start = |ports| Self::start(tempfile::tempdir()?, ports, |_| cluster.clone());
        Ok([start([a, b, c])?, start([d, e, f])?])
    }

    /// Its certificate is `cert.pem` in its folder.
    pub fn with_tls() -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let request = "req -x509 -newkey rsa:2048 -nodes -days 2 -keyout key.pem -out cert.pem \
            -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
        let mut openssl = Command::new(require_program("openssl", "openssl")?);
        run(openssl.args(request.split(' ')).current_dir(&folder))?.success()?;
        Self::start(folder, free_ports()?, |tls_port| {
            format!(
                "<https_port>{tls_port}</https_port><openSSL><server>\
                 <certificateFile>cert.pem</certificateFile><privateKeyFile>key.pem</privateKeyFile>\
                 <verificationMode>none</verificationMode></server></openSSL>"
            )
        })
    }

    /// A current engine, whose cluster has one shard.
    pub fn chdb() -> Result<Self> {
        let usual = env::home_dir().unwrap_or_default().join(".cache/trace4j/chdb/bin/python");
        let python = env::var_os("TRACE4J_CHDB_PYTHON").map_or(usual, PathBuf::from);
        if !python.exists() {
            return skip("it needs a Python with chdb-core: name it in TRACE4J_CHDB_PYTHON");
        }
        let (folder, [port]) = (tempfile::tempdir()?, free_ports()?);
        let mut command = Command::new(python);
        command.args(["-c", include_str!("chdb_server.py")]).arg(folder.path());
        command.arg(port.to_string());
        Self::run(command, folder, port, 0)
    }

    fn start(folder: TempDir, ports: [u16; 3], more: impl Fn(u16) -> String) -> Result<Self> {
        let program = require_file("/usr/sbin/clickhouse-server", "clickhouse-server")?;
        let [http_port, tcp_port, tls_port] = ports;
        // The server's own zone is far from UTC, so that any use of it shows.
        let config = format!(
            "<yandex><logger><console>1</console><level>warning</level></logger>\
             <listen_host>127.0.0.1</listen_host><timezone>Pacific/Chatham</timezone>\
             <http_port>{http_port}</http_port><tcp_port>{tcp_port}</tcp_port>\
             <path>{}/data/</path><mark_cache_size>5368709120</mark_cache_size>\
             <profiles><default><connect_timeout_with_failover_ms>10000\
             </connect_timeout_with_failover_ms></default></profiles><quotas><default/></quotas>\
             <users><{USER}><password>{PASSWORD}</password><networks><ip>127.0.0.1</ip></networks>\
             <profile>default</profile><quota>default</quota></{USER}></users>{}</yandex>",
            folder.path().display(),
            more(tls_port),
        );
        fs::write(folder.path().join("config.xml"), config)?;
        let mut command = Command::new(program);
        command.arg("--config-file").arg(folder.path().join("config.xml")).current_dir(&folder);
        Self::run(command, folder, http_port, tls_port)
    }

    fn run(command: Command, folder: TempDir, port: u16, tls_port: u16) -> Result<Self> {
        fs::write(folder.path().join("password"), format!("{PASSWORD}\n"))?;
        let url = format!("http://127.0.0.1:{port}");
        let tls_url = format!("https://127.0.0.1:{tls_port}");
        let mut server = Self { process: None, command, folder, url, tls_url };
        server.restart()?;
        Ok(server)
    }

    /// With SIGKILL.
    pub fn kill(&mut self) {
        self.process = None;
    }

    pub fn restart(&mut self) -> Result<()> {
        self.kill();
        let mut process = Running::start(&mut self.command)?;
        wait_until("ClickHouse", || process.ensure_alive().map(|()| self.sql("SELECT 1").is_ok()))?;
        self.process = Some(process);
        Ok(())
    }

    pub fn password_file(&self) -> PathBuf {
        self.folder.path().join("password")
    }

    /// The answer, with tabs between its fields.
    pub fn sql(&self, sql: &str) -> Result<String> {
        let login = BASE64_STANDARD.encode(format!("{USER}:{PASSWORD}"));
        let request = http().post(&self.url).header("Authorization", format!("Basic {login}"));
        let mut response = request.send(sql)?;
        let answer = response.body_mut().read_to_string()?;
        ensure!(response.status() == 200, "{sql}: {answer}");
        Ok(answer.trim_end().into())
    }

    pub fn number(&self, sql: &str) -> Result<f64> {
        let answer = self.sql(sql)?;
        answer.parse().with_context(|| format!("{sql} gave {answer}"))
    }

    /// `trace4j fleet WORDS` on this server.
    pub fn fleet_command(&self, words: &[impl AsRef<OsStr>]) -> Command {
        let mut command = trace4j();
        command.arg("fleet").args(words).args(["--url", &self.url, "--user", USER]);
        command.arg("--password-file").arg(self.password_file());
        command
    }

    pub fn fleet(&self, words: &[&str]) -> Result<Finished> {
        run(&mut self.fleet_command(words))
    }

    pub fn ship(&self, path: &Path) -> Result<Finished> {
        run(self.fleet_command(&["ship"]).arg(path))
    }

    pub fn init_cluster(shards: &[Self; 2]) -> Result<()> {
        shards[0]
            .fleet(&["init", "--cluster", CLUSTER, "--url", &shards[1].url])?
            .success()
            .map(drop)
    }

    pub fn report(&self, words: &[&str]) -> Result<serde_json::Value> {
        let report = self.fleet(&[&["report", "--json"], words].concat())?.success()?;
        Ok(serde_json::from_str(&report.stdout)?)
    }
}
