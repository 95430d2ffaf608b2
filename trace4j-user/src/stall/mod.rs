//! Keeps one JVM's stalled file system from holding up the thread that serves all JVMs.
//!
//! A read from FUSE or NFS may never return, and no signal ends it. So such work is done by a
//! helper thread, and a helper that is overdue is left behind for a new one.

mod pages;

use std::cell::{Cell, RefCell};
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread;
use std::time::{Duration, Instant};

pub use pages::Pages;

/// Enough for the symbols of libjvm from a cold disk. The ring holds several seconds of samples.
const MAX_WAIT: Duration = Duration::from_millis(500);

/// Once that is used up, a file system that is only slow gets a twentieth of the time.
const WAIT_EARNED_DIVISOR: u32 = 20;

/// A healthy JVM needs far less, and gets this much when others have used up the common allowance.
const LEAST_COMMON_WAIT: Duration = Duration::from_millis(3);

type Job = Box<dyn FnOnce() + Send>;

thread_local! {
    static HELPER: Cell<Option<Sender<Job>>> = const { Cell::new(None) };
    /// For all JVMs together, since many may share one dead server.
    static COMMON: RefCell<Allowance> = RefCell::new(Allowance::new(2 * MAX_WAIT, WAIT_EARNED_DIVISOR / 2));
}

struct Allowance {
    left: Duration,
    most: Duration,
    earned_divisor: u32,
    updated: Instant,
}

impl Allowance {
    fn new(most: Duration, earned_divisor: u32) -> Self {
        Self { left: most, most, earned_divisor, updated: Instant::now() }
    }

    fn earn(&mut self) -> Duration {
        let passed = std::mem::replace(&mut self.updated, Instant::now()).elapsed();
        self.left = self.most.min(self.left + passed / self.earned_divisor);
        self.left
    }

    fn spend(&mut self, waited: Duration) {
        self.left = self.left.saturating_sub(waited);
    }
}

/// How long one JVM may still make us wait.
pub struct Patience {
    own: Allowance,
    /// Disconnects when the job that was given up ends.
    overdue: Option<Receiver<()>>,
}

impl Default for Patience {
    fn default() -> Self {
        Self { own: Allowance::new(MAX_WAIT, WAIT_EARNED_DIVISOR), overdue: None }
    }
}

impl Patience {
    /// `None` if `work` takes too long. It then goes on, and no other is begun until it ends.
    pub fn wait_for<T: Send + 'static>(
        &mut self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        if self.overdue.as_ref().is_some_and(|job| job.try_recv() == Err(TryRecvError::Empty)) {
            return None;
        }
        let common = COMMON.with_borrow_mut(Allowance::earn).max(LEAST_COMMON_WAIT);
        let (began, limit) = (Instant::now(), self.own.earn().min(common));

        let ((answer, answered), (running, ended)) = (mpsc::sync_channel(1), mpsc::sync_channel(0));
        let helper = HELPER.take().or_else(start_helper)?;
        let job = move || drop((answer.send(work()), running));
        helper.send(Box::new(job)).ok()?;
        let value = answered.recv_timeout(limit).ok();
        self.own.spend(began.elapsed());
        COMMON.with_borrow_mut(|common| common.spend(began.elapsed()));
        self.overdue = value.is_none().then_some(ended);
        HELPER.set(value.is_some().then_some(helper));
        value
    }
}

fn start_helper() -> Option<Sender<Job>> {
    let (helper, jobs) = mpsc::channel::<Job>();
    let work = move || jobs.into_iter().for_each(|job| job());
    thread::Builder::new().name("files".into()).spawn(work).ok().map(|_| helper)
}

/// Even closing a file waits for its file system.
pub fn drop_elsewhere(files: impl Send + 'static) {
    // Without a thread they are dropped here.
    let _ = thread::Builder::new().name("files".into()).spawn(move || drop(files));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stalled_job_holds_up_only_its_own_successors() {
        let (release, stall) = mpsc::channel::<()>();
        let mut stalled = Patience::default();
        stalled.own.spend(MAX_WAIT);
        assert_eq!(stalled.wait_for(move || stall.recv()), None);
        assert_eq!(stalled.wait_for(|| unreachable!("one job at a time")), None::<()>);
        let answer = |patience: &mut Patience| {
            let began = Instant::now();
            while patience.wait_for(|| 7) != Some(7) {
                assert!(began.elapsed() < Duration::from_secs(60));
                thread::sleep(Duration::from_millis(5));
            }
        };
        answer(&mut Patience::default());
        drop(release);
        answer(&mut stalled);
    }

    #[test]
    fn stalled_jvms_use_up_a_common_allowance() {
        let common_left = || COMMON.with_borrow(|common| common.left);
        let mut releases = Vec::new();
        for _ in 0..4 {
            let (release, stall) = mpsc::channel::<()>();
            releases.push(release);
            assert_eq!(Patience::default().wait_for(move || stall.recv()), None);
        }
        assert_eq!(common_left(), Duration::ZERO);
    }
}
