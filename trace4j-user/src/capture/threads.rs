//! The threads of one JVM: their ids, their names, and their entries in the kernel's table.

use std::collections::VecDeque;
use std::ffi::CStr;
use std::rc::Rc;

use procfs::process::Process;
use rustc_hash::{FxHashMap, FxHashSet};
use trace4j_ebpf::walk::JavaThread;

use super::headway::Reading;
use super::kernel::Tables;
use super::sink::{JvmLabel, ThreadLabel};
use crate::hotspot::Hotspot;
use crate::naming::Written;
use crate::recording::{ThreadRole, pool_of};
use crate::task_name::task_names;

/// A call is named for when it began, and its thread may have been renamed a few times since.
const NAMES_KEPT: usize = 8;

/// A thread that takes another's place can leave the list as it was, so a few are checked anyway.
const SPOT_CHECKS: usize = 2;

/// How long the kernel's name for a thread is believed.
const TASK_NAME_NS: u64 = 1_000_000_000;

/// No list of threads has this mark, so the next poll reads the list again.
const STALE_MARK: (u64, u32) = (0, 0);

const AGENT_THREAD: &str = "trace4j";
const DEFLATION_THREAD: &str = "Monitor Deflation Thread";

/// Where a name came from; a later one in this order is never replaced by an earlier one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum NameSource {
    /// The first 15 bytes, as the kernel has them.
    Task,
    /// Read now and then, by the agent or at a slow call.
    Agent,
    Heap,
}

struct Names {
    source: NameSource,
    /// Newest first, each with the time from which it holds.
    history: VecDeque<(u64, Rc<ThreadLabel>)>,
    updated_ns: u64,
}

/// What the agent has said of a `JavaThread`, whose address another thread may have by now.
pub struct AgentName {
    pub name: String,
    pub time_ns: u64,
    /// In the JVM's namespace; 0 if the agent does not know it.
    pub ns_tid: u32,
}

impl AgentName {
    fn is_of(&self, ns_tid: u32) -> bool {
        [0, ns_tid].contains(&self.ns_tid)
    }
}

/// A Java thread that windows can be opened on.
pub struct Watchable {
    pub java: JavaThread,
    pub table_index: u32,
    pub is_carrier: bool,
    /// Not one of the JVM's compiler or service threads.
    pub runs_java: bool,
    /// At its latest clock sample.
    pub sampled: Reading,
}

impl Watchable {
    /// If it carries virtual threads, the word that says which.
    pub fn mount_cell(&self, jvm: &Hotspot) -> Option<u64> {
        let carries = self.is_carrier || self.java.is_carrying(&jvm.memory, &jvm.layout);
        carries.then(|| jvm.mount_cell(&self.java))?
    }
}

#[derive(Default)]
pub struct Changes {
    /// Threads that run Java code, each with its pool.
    pub new: Vec<(u32, u64)>,
    /// The thread of the agent, and of any other loader's.
    pub agents: Vec<u32>,
    pub without_room: u64,
    /// Threads that ended before they were taken on.
    pub passed_over: u64,
}

pub struct Threads {
    label: Rc<JvmLabel>,
    jvm_index: u32,
    /// Whether the JVM numbers its threads differently.
    in_own_namespace: bool,
    pub watchable: FxHashMap<u32, Watchable>,
    /// By `JavaThread`: the thread's id in the JVM's namespace and in ours.
    listed: FxHashMap<u64, (u32, u32)>,
    tids: FxHashMap<u32, u32>,
    names: FxHashMap<u32, Names>,
    /// Names from the agent for threads that are not listed yet.
    early_names: FxHashMap<u64, AgentName>,
    mark: Option<(u64, u32)>,
    spot: usize,
    /// The `JavaThread` that was listed last, and so is the likeliest to be replaced.
    newest: u64,
    has_deflation_thread: bool,
    /// The listed threads that the kernel's table has no room for.
    without_room: FxHashSet<u32>,
    /// A new thread is taken on only if the next poll still finds it.
    pub is_sparing: bool,
    /// By `JavaThread`: the ids of the threads that wait for that, in the JVM's namespace.
    on_probation: FxHashMap<u64, u32>,
    /// Threads that have got their first name from Java, each with the pool that it puts them in.
    pub pools: Vec<(u32, u64)>,
}

impl Threads {
    pub fn new(label: Rc<JvmLabel>, jvm_index: u32) -> Self {
        let status = Process::new(label.jvm.pid as i32).and_then(|process| process.status());
        Self {
            in_own_namespace: status
                .is_ok_and(|status| status.nspid.is_some_and(|ids| ids.len() > 1)),
            label,
            jvm_index,
            watchable: FxHashMap::default(),
            listed: FxHashMap::default(),
            tids: FxHashMap::default(),
            names: FxHashMap::default(),
            early_names: FxHashMap::default(),
            mark: None,
            spot: 0,
            newest: 0,
            has_deflation_thread: false,
            without_room: FxHashSet::default(),
            is_sparing: false,
            on_probation: FxHashMap::default(),
            pools: Vec::new(),
        }
    }

    /// Makes the next poll of the thread list read every thread's id again.
    pub fn suspect_change(&mut self) {
        self.mark = None;
    }

    /// The threads that have ended, if the list may have changed; then call [`Threads::update`].
    pub fn ended(&mut self, jvm: &Hotspot) -> Option<(Vec<u64>, Vec<u32>)> {
        let mark = jvm.thread_list_mark()?;
        let same =
            |(address, (ns_tid, _)): (&u64, &(u32, u32))| jvm.thread_tid(*address) == Some(*ns_tid);
        self.spot = (self.spot + SPOT_CHECKS) % self.listed.len().max(1);
        let spots = self.listed.iter().skip(self.spot).take(SPOT_CHECKS);
        let spots_hold = spots.chain(self.listed.get_key_value(&self.newest)).all(same);
        if self.mark == Some(mark) && spots_hold {
            return None;
        }
        // Only a full poll reads every id again; the list alone shows most changes.
        let trusts_ids = self.mark.is_some() && spots_hold;
        self.mark = Some(mark);
        let list = jvm.java_threads()?;
        let present: FxHashSet<_> = list.iter().collect();
        let gone = self.listed.extract_if(|address, ids| {
            !present.contains(address) || !trusts_ids && !same((address, &*ids))
        });
        let (ns_tids, gone): (Vec<_>, _) = gone.map(|(_, ids)| ids).unzip();
        self.tids.retain(|ns_tid, _| !ns_tids.contains(ns_tid));
        Some((list, gone))
    }

    /// The windows of the `ended` threads must be closed.
    pub fn update(
        &mut self,
        jvm: &Hotspot,
        tables: &mut Tables,
        list: &[u64],
        ended: &[u32],
    ) -> Changes {
        let mut changes = Changes::default();
        self.without_room.retain(|tid| !ended.contains(tid));
        for thread in ended.iter().filter_map(|tid| self.watchable.remove(tid)) {
            tables.remove_thread(thread.table_index);
        }
        let (mut mapped, mut seen_before) = (false, std::mem::take(&mut self.on_probation));
        for address in list {
            if self.listed.contains_key(address) {
                continue;
            }
            let Some(info) = jvm.thread_info(*address) else {
                self.mark = Some(STALE_MARK);
                continue;
            };
            if seen_before.get(address) == Some(&info.ns_tid) {
                seen_before.remove(address);
            } else if self.is_sparing {
                self.on_probation.insert(*address, info.ns_tid);
                self.mark = self.mark.and(Some(STALE_MARK));
                continue;
            }
            if self.in_own_namespace && !self.tids.contains_key(&info.ns_tid) && !mapped {
                self.map_namespace_ids();
                mapped = true;
            }
            let tid = if self.in_own_namespace {
                self.tids.get(&info.ns_tid).copied()
            } else {
                Some(info.ns_tid)
            };
            // Reading its name proves that the thread is this JVM's, whatever the JVM's list says.
            let Some((tid, mut task_name)) = tid.and_then(|tid| Some((tid, self.task_name(tid)?)))
            else {
                continue;
            };
            // A thread that has just ended may have left its id in memory that a new one now has.
            if self.watchable.contains_key(&tid) {
                self.suspect_change();
                continue;
            }
            self.listed.insert(*address, (info.ns_tid, tid));
            self.newest = *address;
            // From JDK 26 on the kernel has the same name for any "MonitoringThread", but the JVM
            // lists its own thread first.
            if !self.has_deflation_thread && task_names(DEFLATION_THREAD).contains(&task_name) {
                (self.has_deflation_thread, task_name) = (true, DEFLATION_THREAD.into());
                self.rename(tid, task_name.clone(), NameSource::Agent, 0);
            }
            if let Some(told) = self.early_names.remove(address).filter(|it| it.is_of(info.ns_tid))
            {
                self.rename(tid, told.name, NameSource::Agent, told.time_ns);
            }
            changes.agents.extend((task_name == AGENT_THREAD).then_some(tid));
            let Some(table_index) = tables.add_thread(tid, self.jvm_index, &info.thread) else {
                self.without_room.insert(tid);
                changes.without_room += 1;
                continue;
            };
            let thread = Watchable {
                java: info.thread,
                table_index,
                is_carrier: false,
                sampled: Reading::default(),
                runs_java: role_by_name(&task_name, true) == ThreadRole::Application,
            };
            changes.new.extend(thread.runs_java.then(|| (tid, pool_of(&task_name))));
            self.watchable.insert(tid, thread);
        }
        self.early_names.retain(|address, _| self.on_probation.contains_key(address));
        Changes { passed_over: seen_before.len() as u64, ..changes }
    }

    /// How many Java threads are known to be there, but cannot be watched.
    pub fn missing(&self) -> usize {
        self.without_room.len() + self.on_probation.len()
    }

    /// Our id of a thread, from the JVM's.
    pub fn tid_of(&self, ns_tid: u32) -> Option<u32> {
        if self.in_own_namespace { self.tids.get(&ns_tid).copied() } else { Some(ns_tid) }
    }

    pub fn tid_at(&self, java_thread: u64) -> Option<u32> {
        self.listed.get(&java_thread).map(|(_, tid)| *tid)
    }

    fn map_namespace_ids(&mut self) {
        let known: FxHashSet<u32> = self.listed.values().map(|(_, tid)| *tid).collect();
        self.tids.retain(|_, tid| known.contains(tid));
        let Ok(tasks) = std::fs::read_dir(format!("/proc/{}/task", self.label.jvm.pid)) else {
            return;
        };
        for task in tasks.flatten() {
            if let Some(tid) = task.file_name().to_str().and_then(|name| name.parse().ok())
                && !known.contains(&tid)
                && let Ok(status) = std::fs::read(task.path().join("status"))
                && let Some(ids) =
                    String::from_utf8_lossy(&status).lines().find(|line| line.starts_with("NSpid:"))
                && let Some(Ok(ns_tid)) = ids.split_whitespace().last().map(str::parse)
            {
                self.tids.insert(ns_tid, tid);
            }
        }
    }

    fn task_name(&self, tid: u32) -> Option<String> {
        let name = std::fs::read(format!("/proc/{}/task/{tid}/comm", self.label.jvm.pid)).ok()?;
        Some(text_of_name(&name))
    }

    pub fn remove_all(&mut self, tables: &mut Tables) {
        self.watchable.drain().for_each(|(_, thread)| tables.remove_thread(thread.table_index));
    }

    /// Forgets the names of threads that are not Java threads any more, or never were.
    pub fn forget_old_names(&mut self, now_ns: u64) {
        let is_recent = |names: &Names| names.updated_ns + 5 * TASK_NAME_NS > now_ns;
        self.names.retain(|tid, names| self.watchable.contains_key(tid) || is_recent(names));
    }

    pub fn name_from_agent(&mut self, jvm: &Hotspot, java_thread: u64, told: AgentName) {
        match self.listed.get(&java_thread) {
            Some((ns_tid, tid))
                if told.is_of(*ns_tid) && jvm.thread_tid(java_thread) == Some(*ns_tid) =>
            {
                self.rename(*tid, told.name, NameSource::Agent, told.time_ns)
            }
            listed if self.early_names.len() < 4096 => {
                // Only a thread in another's place calls for reading every id again.
                self.mark = self.mark.filter(|_| listed.is_none()).and(Some(STALE_MARK));
                self.early_names.insert(java_thread, told);
            }
            _ => {}
        }
    }

    pub fn rename(&mut self, tid: u32, name: String, source: NameSource, time_ns: u64) {
        let is_java = source != NameSource::Task || self.watchable.contains_key(&tid);
        // JDK 8 gives the kernel no names. Later names may be those of requests rather than of
        // pools.
        if source != NameSource::Task
            && self.names.get(&tid).is_none_or(|names| names.source == NameSource::Task)
        {
            self.pools.push((tid, pool_of(&name)));
        }
        let names = self.names.entry(tid).or_insert(Names {
            source,
            history: VecDeque::new(),
            updated_ns: 0,
        });
        if source < names.source {
            return;
        }
        if source > names.source {
            names.history.clear();
        }
        (names.source, names.updated_ns) = (source, time_ns);
        // Whoever runs Java code is the application's, whatever it calls itself.
        let role = if source == NameSource::Heap {
            ThreadRole::Application
        } else {
            role_by_name(&name, is_java)
        };
        let same = |(_, label): &&(u64, Rc<ThreadLabel>)| label.name == name && label.role == role;
        let label = match names.history.iter().find(same) {
            Some((_, label)) if Rc::ptr_eq(label, &names.history[0].1) => return,
            Some((_, label)) => label.clone(),
            None => Rc::new(ThreadLabel {
                jvm: self.label.clone(),
                tid,
                name,
                role,
                written: Written::default(),
            }),
        };
        names.history.truncate(NAMES_KEPT - 1);
        names.history.push_front((time_ns, label));
    }

    pub fn is_named_by_samples(&self, tid: u32) -> bool {
        self.names.get(&tid).is_some_and(|names| names.source == NameSource::Heap)
    }

    fn needs_task_name(&self, tid: u32, time_ns: u64) -> bool {
        self.names.get(&tid).is_none_or(|names| {
            names.source == NameSource::Task && names.updated_ns + TASK_NAME_NS < time_ns
        })
    }

    /// Takes the name that came with a sample. Reading it later is dear, and may be too late.
    pub fn note_task_name(&mut self, tid: u32, name: &[u8], time_ns: u64) {
        if self.needs_task_name(tid, time_ns)
            && let Ok(name) = CStr::from_bytes_until_nul(name)
        {
            self.rename(tid, text_of_name(name.to_bytes()), NameSource::Task, time_ns);
        }
    }

    /// The thread under the name that it had at a time.
    pub fn label(&mut self, tid: u32, time_ns: u64) -> Rc<ThreadLabel> {
        if self.needs_task_name(tid, time_ns) {
            let earlier = || Some(self.names.get(&tid)?.history[0].1.name.clone());
            let name = self.task_name(tid).or_else(earlier);
            let name = name.unwrap_or_else(|| format!("[thread {tid}]"));
            self.rename(tid, name, NameSource::Task, time_ns);
        }
        let history = &self.names[&tid].history;
        let held = history.iter().find(|(from_ns, _)| *from_ns <= time_ns);
        held.unwrap_or(&history[history.len() - 1]).1.clone()
    }
}

fn text_of_name(task_name: &[u8]) -> String {
    String::from_utf8_lossy(task_name.trim_ascii_end()).into_owned()
}

fn role_by_name(name: &str, is_java_thread: bool) -> ThreadRole {
    // Those with two dots are the kernel's names from JDK 26 on.
    const COMPILER: [&str; 6] =
        ["C1 Compiler", "C2 Compiler", "C1 Comp..", "C2 Comp..", "JVMCI", "Sweeper thread"];
    const GC: [&str; 11] = [
        "GC ",
        "G1 ",
        "ParGC",
        "Gang worker",
        "CMS ",
        "Shenandoah",
        "Shenand..",
        "ZWorker",
        "ZDri",
        "XWorker",
        "XDri",
    ];
    const SERVICE: [&str; 6] = [
        "Service Thread",
        "Signal Dispatch",
        "Signal ..atcher",
        "Monitor Deflati",
        "Attach Listener",
        AGENT_THREAD,
    ];
    let is_among = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
    match is_java_thread {
        _ if is_among(&COMPILER) => ThreadRole::Compiler,
        false if is_among(&GC) => ThreadRole::Gc,
        true if !is_among(&SERVICE) => ThreadRole::Application,
        _ => ThreadRole::Vm,
    }
}
