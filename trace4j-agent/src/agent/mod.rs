//! The part that runs inside the JVM.
//!
//! Each loader is served by one daemon thread and one JVMTI environment. The JVM's own threads
//! only ever append to a queue. When the loader goes, events are disabled and the thread ends.

mod callbacks;
mod connection;
mod java;
mod jvmti;
mod old_libc;
mod thread_starts;
mod threads;
mod virtual_threads;

use std::ffi::{CStr, c_char, c_void};
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use jni::sys::{JavaVM, jint};

use self::connection::Connection;
use self::java::{Jni, Vm};
use self::jvmti::Jvmti;
use self::threads::NamePoll;
use self::virtual_threads::Watch;
use crate::Refusal;
use crate::virtual_threads::{Settings, read_options};

// The unwinder is linked in, because small container images have no libgcc_s.
#[link(name = "gcc_eh", kind = "static", modifiers = "-bundle")]
unsafe extern "C" {}

const NAME_POLL_PERIOD: Duration = Duration::from_millis(200);

/// HotSpot wants about 100 kB of a thread's stack for its guard zones.
const STACK_BYTES: usize = 512 << 10;

/// A place for one loader. Its environment is reused, never disposed of: a callback may still be
/// running in it.
struct Slot {
    is_taken: AtomicBool,
    jvmti: OnceLock<Jvmti>,
    connection: Mutex<Option<Arc<Connection>>>,
    virtual_threads: virtual_threads::events::Shared,
}

static SLOTS: [Slot; 4] = [const {
    Slot {
        is_taken: AtomicBool::new(false),
        jvmti: OnceLock::new(),
        connection: Mutex::new(None),
        virtual_threads: virtual_threads::events::Shared::new(),
    }
}; 4];

/// Frees its slot when dropped.
struct Lease(&'static Slot);

impl Drop for Lease {
    fn drop(&mut self) {
        lock(&self.0.connection).take();
        self.0.is_taken.store(false, Ordering::Release);
    }
}

/// Called by the JVM's attach listener, once for each loader.
///
/// # Safety
/// `vm` is the running JVM, and `options` is null or a C string.
#[unsafe(no_mangle)]
pub unsafe extern "system" fn Agent_OnAttach(
    vm: *mut JavaVM,
    options: *const c_char,
    _reserved: *mut c_void,
) -> jint {
    if options.is_null() {
        return Refusal::NoLoader as jint;
    }
    // SAFETY: the caller's promise.
    let (vm, options) = unsafe { (Vm::new(vm), CStr::from_ptr(options)) };
    match contain(|| start(vm, &options.to_string_lossy())) {
        Some(Ok(())) => 0,
        Some(Err(refusal)) => refusal as jint,
        None => -1,
    }
}

fn start(vm: Vm, options: &str) -> Result<(), Refusal> {
    // The JVM's standard error is not ours to write to. The hook is private to this library.
    panic::set_hook(Box::new(|_| ()));
    let (socket_path, settings) = read_options(options);
    let connection = Connection::open(socket_path.as_ref()).map_err(|_| Refusal::NoLoader)?;
    let slot = SLOTS.iter().find(|slot| !slot.is_taken.swap(true, Ordering::Acquire));
    let lease = Lease(slot.ok_or(Refusal::Busy)?);
    let jvmti = match lease.0.jvmti.get() {
        Some(jvmti) => *jvmti,
        None => {
            let created = Jvmti::create(vm, &callbacks::TABLE).ok_or(Refusal::NoJvmti)?;
            *lease.0.jvmti.get_or_init(|| created)
        }
    };
    let builder = thread::Builder::new().name("trace4j".into()).stack_size(STACK_BYTES);
    let group = jvmti.system_thread_group(vm).ok_or(Refusal::NoJvmti)?;
    let body = move || {
        // The system group keeps this thread out of the application's `Thread.activeCount()`.
        let Some(attached) = vm.attach_daemon(c"trace4j", group) else { return };
        let connection = Arc::new(connection);
        *lock(&lease.0.connection) = Some(connection.clone());
        contain(|| serve(lease.0, (jvmti, attached.jni()), &connection, settings));
        connection.close();
        jvmti.set_events(false);
        drop(lease);
    };
    builder.spawn(body).map(drop).map_err(|_| Refusal::NoThread)
}

/// Returns when the loader or the JVM has gone.
fn serve(
    slot: &'static Slot,
    (jvmti, jni): (Jvmti, Jni),
    connection: &Connection,
    settings: Option<Settings>,
) -> Option<()> {
    connection::become_agent_thread();
    let mut names = NamePoll::new(jvmti, jni)?;
    jvmti.set_events(true).then_some(())?;
    names.announce_all(connection);
    let mut watch = settings.map(|it| Watch::new(jvmti, jni, &slot.virtual_threads, it));
    // Not before the replay, during which nobody would look at the cost.
    jvmti.replay_code();
    watch.iter_mut().for_each(|watch| watch.look(connection));
    let mut next_poll = Instant::now() + NAME_POLL_PERIOD;
    let next_look = |watch: &Option<Watch>| watch.as_ref().and_then(Watch::next_look);
    while connection.pump(next_look(&watch).map_or(next_poll, |look| look.min(next_poll))) {
        watch.iter_mut().for_each(|watch| watch.look(connection));
        if Instant::now() >= next_poll {
            names.announce_some(connection);
            next_poll = Instant::now() + NAME_POLL_PERIOD;
        }
    }
    Some(())
}

fn slot_of(jvmti: Jvmti) -> Option<&'static Slot> {
    SLOTS.iter().find(|slot| slot.jvmti.get() == Some(&jvmti))
}

/// Runs the body of a callback, if its environment still has a loader.
fn with_connection(jvmti: Jvmti, body: impl FnOnce(&Connection)) {
    contain(|| {
        let connection = lock(&slot_of(jvmti)?.connection).clone()?;
        connection.is_open().then(|| body(&connection))
    });
}

/// Keeps a panic from reaching the JVM.
fn contain<T>(body: impl FnOnce() -> T) -> Option<T> {
    panic::catch_unwind(AssertUnwindSafe(body)).ok()
}

/// No lock is held across a call into the JVM, which may stop at a safepoint whose GC callback
/// wants the same lock.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn now_ns() -> u64 {
    clock_ns(libc::CLOCK_MONOTONIC)
}

fn clock_ns(clock: libc::clockid_t) -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a live timespec.
    unsafe { libc::clock_gettime(clock, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

fn thread_id() -> u32 {
    // SAFETY: gettid has no arguments.
    unsafe { libc::syscall(libc::SYS_gettid) as u32 }
}
