//! JVMs in containers, of other users, and on file systems that allow little.

use std::fs;
use std::os::unix::fs::MetadataExt;

use anyhow::{Result, ensure};
use libtest_mimic::Trial;

use super::agent::Events;
use super::{
    PrivateTmp, Tracer, as_user, command, ensure_traced_without_agent, ensure_unharmed,
    has_agent_thread, named_pids, start,
};
use crate::support::{Jdk, Jdks, PidNamespace, Suite, run, trace4j, trace4j_path, wait_until};

pub fn trials() -> Vec<Trial> {
    let mut suite = Suite::new("isolation");
    suite.per_jdk(Jdks::All, "container", container);
    suite.per_jdk(Jdks::All, "other_users", other_users);
    suite.per_jdk(Jdks::Main, "nothing_writable", nothing_writable);
    suite.per_jdk(Jdks::Newest, "noexec_tmp", noexec_tmp);
    suite.per_jdk(Jdks::Newest, "user_namespace", user_namespace);
    suite.test("proc_of_another_namespace", foreign_proc);
    suite.test("command_and_recording_belong_to_the_sudo_user", sudo_user);
    suite.into_trials()
}

fn container(jdk: &Jdk) -> Result<()> {
    let tmp = PrivateTmp::new()?;
    let as_init = "unshare --pid --fork --mount-proc --kill-child";
    let mut program = start(&mut command(tmp.service(jdk, "", as_init, "")?))?;
    let pid = program.child_pid()?;
    let mut tracer = Tracer::of(pid)?;
    wait_until("the agent", || has_agent_thread(pid))?;
    tracer.wait_for("timed calls", |trace| {
        trace.invocation_count > 0 && named_pids(trace) == [pid]
    })?;
    ensure!(fs::exists(tmp.0.path().join(".java_pid1"))?, "the JVM is not pid 1");
    let (trace, _) = tracer.stop()?;
    ensure!(!trace.jvms[0].container.is_empty(), "it has no container label");
    let is_main = |thread: &&trace4j::recording::Thread| thread.name == "main";
    let tids: Vec<_> = trace.threads.iter().filter(is_main).map(|thread| thread.tid).collect();
    let is_ours = matches!(tids[..], [tid] if fs::exists(format!("/proc/{pid}/task/{tid}"))?);
    ensure!(is_ours, "the main thread's id is not the tracer's: {tids:?}");
    ensure_unharmed(program)?;
    tmp.ensure_tidy()
}

fn other_users(jdk: &Jdk) -> Result<()> {
    let tmp = PrivateTmp::new()?;
    let of_user = |uid| start(&mut command(tmp.service(jdk, "", &as_user(uid), "")?));
    let programs = [of_user(60_001)?, of_user(60_002)?];
    let pids = programs.each_ref().map(|program| program.pid().to_string());
    let mut tracer = Tracer::start(None, "umask 077", &["-p", &pids[0], "-p", &pids[1]])?;
    for program in &programs {
        wait_until("the agent", || has_agent_thread(program.pid()))?;
    }
    tracer.wait_for_names(2)?;
    let mut users: Vec<_> = tracer.stop()?.0.jvms.into_iter().map(|jvm| jvm.user).collect();
    users.sort();
    ensure!(users == ["60001", "60002"], "the users are {users:?}");
    tmp.ensure_tidy()?;
    programs.into_iter().try_for_each(ensure_unharmed)
}

fn nothing_writable(jdk: &Jdk) -> Result<()> {
    let tmp = PrivateTmp::new()?;
    let setup = "mount -o remount,bind,ro /tmp; mount -o remount,bind,ro /";
    let program = start(&mut command(tmp.service(jdk, setup, "", "")?))?;
    let pid = program.pid();
    ensure_traced_without_agent(program, pid, "read-only")
}

fn noexec_tmp(jdk: &Jdk) -> Result<()> {
    let tmp = PrivateTmp::new()?;
    let setup = "mount -o remount,bind,noexec /tmp; mount -t tmpfs tmpfs /var/tmp";
    let program = start(&mut command(tmp.service(jdk, setup, "", "")?))?;
    Events::of(program.pid())?.wait_for_agent()?;
    let left = fs::read_dir(format!("/proc/{}/root/var/tmp", program.pid()))?.count();
    ensure!(left == 0, "{left} files were left in /var/tmp");
    tmp.ensure_tidy()?;
    ensure_unharmed(program)
}

/// A rootless container: its root is an ordinary user outside, and our root is nobody inside.
fn user_namespace(jdk: &Jdk) -> Result<()> {
    let tmp = PrivateTmp::new()?;
    let rootless = format!("{} unshare --user --map-root-user", as_user(60_001));
    if !run(&mut command(rootless.split(' ').chain(["true"])))?.status.success() {
        return crate::support::skip("the kernel refuses ordinary users a user namespace");
    }
    let program = start(&mut command(tmp.service(jdk, "", &rootless, "")?))?;
    Events::of(program.pid())?.wait_for_agent()?;
    tmp.ensure_tidy()?;
    ensure_unharmed(program)
}

fn foreign_proc() -> Result<()> {
    let namespace = PidNamespace::new()?;
    let mut list = namespace.command(["unshare", "--pid", "--fork"]);
    let finished = run(list.arg(trace4j_path()).arg("list"))?;
    let is_clear = !finished.status.success() && finished.stderr.contains("--mount-proc");
    ensure!(is_clear, "it said: {}", finished.stderr);
    Ok(())
}

fn sudo_user() -> Result<()> {
    let tmp = PrivateTmp::new()?;
    // The user can write to the first folder, and only root to the second.
    for path in [tmp.0.path().join("out.t4j"), tmp.0.path().join("jdk/out.t4j")] {
        // The signals above 28 are left out, because glibc keeps some of them for itself.
        let script = "nice; ulimit -n; grep -E 'SigIgn|SigBlk' /proc/self/status | cut -c-8,18-";
        let probe = ["sh", "-c", script];
        let mut record = trace4j();
        record.envs([("SUDO_UID", "60001"), ("SUDO_GID", "60002")]).current_dir("/");
        let traced =
            run(record.args(["record", "-o"]).arg(&path).arg("--").args(probe))?.success()?;
        let plain = run(&mut command(probe))?.success()?;
        ensure!(
            traced.stdout == plain.stdout,
            "traced:\n{}plain:\n{}",
            traced.stdout,
            plain.stdout
        );
        let file = fs::metadata(&path)?;
        let found = (file.uid(), file.gid(), file.mode() & 0o777);
        ensure!(found == (60_001, 60_002, 0o600), "{} has {found:?}", path.display());
    }
    Ok(())
}
