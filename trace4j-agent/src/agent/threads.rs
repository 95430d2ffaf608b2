//! Thread names. JVMTI has no event for a rename, so they are polled.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::OnceLock;
use std::sync::atomic::Ordering;

use jni::sys::{jfieldID, jobject};

use super::connection::Connection;
use super::java::Jni;
use super::jvmti::Jvmti;
use super::{lock, now_ns};
use crate::message::Message;

const THREADS_PER_POLL: usize = 128;

/// The threads that virtual threads run on. Their name spares a look at any other's class.
const CARRIER_NAME: &str = "ForkJoinPool-";
const CARRIER_CLASS: &str = "Ljdk/internal/misc/CarrierThread;";

/// The ids of `Thread.name` and `Thread.eetop`.
static FIELDS: OnceLock<(usize, usize)> = OnceLock::new();

#[derive(Clone, Copy)]
struct Announced {
    name_hash: u64,
    ns_tid: u32,
}

/// What the loader has been told, by `JavaThread`. A thread unseen for a whole round is forgotten.
#[derive(Default)]
pub struct KnownThreads {
    this_round: HashMap<u64, Announced>,
    last_round: HashMap<u64, Announced>,
}

pub fn name_of(jni: Jni, thread: jobject) -> Option<String> {
    jni.string_field(thread, FIELDS.get()?.0 as jfieldID)
}

/// `None` for a virtual thread, and for one that has ended.
pub fn java_thread_of(jni: Jni, thread: jobject) -> Option<u64> {
    jni.long_field(thread, FIELDS.get()?.1 as jfieldID).filter(|it| *it != 0)
}

/// Sends the name of `thread` if it is new. Its tid is known only to the thread itself, at its start.
pub fn announce(
    connection: &Connection,
    (jvmti, jni): (Jvmti, Jni),
    thread: jobject,
    starting_tid: Option<u32>,
) -> Option<()> {
    let time_ns = now_ns();
    let (name, java_thread) = (name_of(jni, thread)?, java_thread_of(jni, thread)?);
    let mut hasher = DefaultHasher::new();
    name.hash(&mut hasher);
    let name_hash = hasher.finish();
    let before = {
        let known = lock(&connection.threads);
        known.this_round.get(&java_thread).or(known.last_round.get(&java_thread)).copied()
    };
    let ns_tid = starting_tid.or(before.map(|before| before.ns_tid)).unwrap_or(0);
    if starting_tid.is_some() || before.is_none_or(|before| before.name_hash != name_hash) {
        if name.starts_with(CARRIER_NAME)
            && jvmti.class_of(jni, thread).is_some_and(|it| it == CARRIER_CLASS)
        {
            connection.has_carriers.store(true, Ordering::Relaxed);
        }
        connection
            .send(&Message::ThreadName { time_ns, ns_tid, java_thread, name })
            .then_some(())?;
    }
    lock(&connection.threads).this_round.insert(java_thread, Announced { name_hash, ns_tid });
    Some(())
}

/// For a thread whose start is not announced, so that it does not pass for an earlier one that had
/// the same `JavaThread`.
pub fn forget(connection: &Connection, jni: Jni, thread: jobject) -> Option<()> {
    let java_thread = java_thread_of(jni, thread)?;
    let mut known = lock(&connection.threads);
    known.this_round.remove(&java_thread);
    known.last_round.remove(&java_thread).map(drop)
}

pub struct NamePoll {
    jvmti: Jvmti,
    jni: Jni,
    next_index: usize,
}

impl NamePoll {
    pub fn new(jvmti: Jvmti, jni: Jni) -> Option<Self> {
        let fields = jni.in_local_frame(|| jvmti.thread_fields(jni))?;
        let find = |wanted: (&str, &str)| {
            let field = fields.iter().find(|(name, kind, _)| (&**name, &**kind) == wanted);
            field.map(|(_, _, id)| *id as usize)
        };
        let found = (find(("name", "Ljava/lang/String;"))?, find(("eetop", "J"))?);
        FIELDS.get_or_init(|| found);
        Some(Self { jvmti, jni, next_index: 0 })
    }

    pub fn announce_all(&mut self, connection: &Connection) {
        self.poll(connection, usize::MAX);
    }

    pub fn announce_some(&mut self, connection: &Connection) {
        self.poll(connection, THREADS_PER_POLL);
    }

    fn poll(&mut self, connection: &Connection, limit: usize) {
        let jni = self.jni;
        jni.in_local_frame(|| {
            let threads = self.jvmti.all_threads()?;
            for thread in threads.iter().skip(self.next_index).take(limit) {
                announce(connection, (self.jvmti, jni), *thread, None);
            }
            self.next_index = self.next_index.saturating_add(limit);
            if self.next_index >= threads.len() {
                self.next_index = 0;
                let mut known = lock(&connection.threads);
                known.last_round = std::mem::take(&mut known.this_round);
            }
            Some(())
        });
    }
}
