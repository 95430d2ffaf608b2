//! The bounded queue between the JVM's threads and the loader's socket.

use std::cell::Cell;
use std::collections::HashSet;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use super::thread_starts::ThreadStarts;
use super::threads::KnownThreads;
use super::{lock, now_ns};
use crate::message::{MAX_FRAME_BYTES, Message};
use crate::virtual_threads::Report;

const MAX_QUEUE_BYTES: usize = MAX_FRAME_BYTES;

/// The agent's own thread, which may wait, leaves the rest of the queue to the JVM's threads.
const REPLAY_QUEUE_BYTES: usize = 64 << 10;

/// Fills a table of 1.2 MB.
const MAX_KNOWN_METHODS: usize = 110_000;

const BATCH_PERIOD: Duration = Duration::from_millis(25);

/// A loader that reads nothing for this long is given up.
const PATIENCE: Duration = Duration::from_secs(5);

thread_local! {
    static IS_AGENT_THREAD: Cell<bool> = const { Cell::new(false) };
}

pub fn is_agent_thread() -> bool {
    IS_AGENT_THREAD.get()
}

pub fn become_agent_thread() {
    IS_AGENT_THREAD.set(true);
}

#[derive(Default)]
struct Queue {
    frames: Vec<u8>,
    dropped: u64,
    known_methods: HashSet<u64>,
}

pub struct Connection {
    socket: UnixStream,
    /// A byte written to the first wakes the agent's thread, which polls the second.
    bell: (UnixStream, UnixStream),
    is_open: AtomicBool,
    queue: Mutex<Queue>,
    /// Taken from the queue and not yet written. It has its own lock so that no callback waits
    /// for a system call.
    outgoing: Mutex<Vec<u8>>,
    pub threads: Mutex<KnownThreads>,
    pub thread_starts: Mutex<ThreadStarts>,
    /// 0 outside a pause.
    pub gc_start_ns: AtomicU64,
    /// The JVM has been seen to run virtual threads.
    pub has_carriers: AtomicBool,
    /// The loader waits for the answer to a roll call.
    pub is_asked: AtomicBool,
}

impl Connection {
    /// The loader listens under the JVM's own user id; anyone else is refused.
    pub fn open(path: &Path) -> io::Result<Self> {
        let socket = UnixStream::connect(path)?;
        let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: 0 };
        let (fd, mut size) = (socket.as_raw_fd(), size_of_val(&peer) as libc::socklen_t);
        // SAFETY: the pointers are to a live ucred and its size.
        let is_own_user = unsafe {
            let value = (&raw mut peer).cast();
            libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, value, &mut size) == 0
                && peer.uid == libc::geteuid()
        };
        if !is_own_user {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        Self::over(socket)
    }

    fn over(socket: UnixStream) -> io::Result<Self> {
        let bell = UnixStream::pair()?;
        [&socket, &bell.0, &bell.1].iter().try_for_each(|end| end.set_nonblocking(true))?;
        Ok(Self {
            socket,
            bell,
            is_open: AtomicBool::new(true),
            queue: Mutex::default(),
            outgoing: Mutex::default(),
            threads: Mutex::default(),
            thread_starts: Mutex::new(ThreadStarts::new(now_ns())),
            gc_start_ns: AtomicU64::new(0),
            has_carriers: AtomicBool::new(false),
            is_asked: AtomicBool::new(false),
        })
    }

    pub fn is_open(&self) -> bool {
        self.is_open.load(Ordering::Relaxed)
    }

    pub fn close(&self) {
        self.is_open.store(false, Ordering::Relaxed);
        self.ring();
    }

    /// Wakes the agent's thread.
    pub fn ring(&self) {
        // A full bell has been rung already.
        let _ = (&self.bell.0).write(&[0]);
    }

    pub fn unknown_methods(&self, mut ids: Vec<u64>) -> Vec<u64> {
        let mut queue = lock(&self.queue);
        if queue.known_methods.len() > MAX_KNOWN_METHODS {
            queue.known_methods.clear();
        }
        ids.retain(|id| !queue.known_methods.contains(id));
        ids
    }

    pub fn count_drop(&self) {
        lock(&self.queue).dropped += 1;
    }

    /// Queues a message, or counts it as dropped and returns false.
    pub fn send(&self, message: &Message) -> bool {
        let mut frame = Vec::new();
        let is_valid = message.write_frame(&mut frame).is_ok();
        let method = if let Message::Method { id, .. } = message { Some(*id) } else { None };
        self.enqueue(frame, is_valid, method)
    }

    /// Queues a report, or counts it as dropped.
    pub fn report(&self, report: &Report) {
        let mut frame = Vec::new();
        let is_valid = report.write_frame(&mut frame).is_ok();
        self.enqueue(frame, is_valid, None);
    }

    /// A frame that describes a `method` is queued only once.
    fn enqueue(&self, frame: Vec<u8>, is_valid: bool, method: Option<u64>) -> bool {
        let mut queue = lock(&self.queue);
        let queued_bytes = queue.frames.len();
        let fits = queued_bytes + frame.len() <= MAX_QUEUE_BYTES;
        if !(is_valid && fits && queue.frames.try_reserve(frame.len()).is_ok()) {
            queue.dropped += 1;
            return false;
        }
        if method.is_some_and(|id| !queue.known_methods.insert(id)) {
            return true;
        }
        queue.frames.extend(frame);
        drop(queue);
        if queued_bytes == 0 {
            self.ring();
        } else if queued_bytes > REPLAY_QUEUE_BYTES && is_agent_thread() {
            self.drain();
        }
        true
    }

    /// Writes what the socket takes without waiting; returns whether that was everything.
    pub fn flush(&self) -> bool {
        let mut outgoing = lock(&self.outgoing);
        loop {
            if outgoing.is_empty() {
                let mut queue = lock(&self.queue);
                *outgoing = std::mem::take(&mut queue.frames);
                let messages = std::mem::take(&mut queue.dropped);
                if messages > 0
                    && (Message::Dropped { messages }).write_frame(&mut outgoing).is_err()
                {
                    queue.dropped = messages;
                }
                if outgoing.is_empty() {
                    return true;
                }
            }
            // The standard library sends with MSG_NOSIGNAL, so a dead loader raises no SIGPIPE.
            match (&self.socket).write(&outgoing) {
                Ok(written) => drop(outgoing.drain(..written)),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return false,
                Err(_) => {
                    self.close();
                    return false;
                }
            }
        }
    }

    /// Writes everything, or closes the connection. Only for the agent's thread.
    fn drain(&self) {
        while self.is_open() && !self.flush() {
            let deadline = Instant::now() + PATIENCE;
            // The bell is no use here, since the queue is not empty: look for a close in steps.
            while self.is_open() && !wait([(&self.socket, libc::POLLOUT)], BATCH_PERIOD)[0] {
                if Instant::now() > deadline {
                    self.close();
                }
            }
        }
    }

    /// Waits for messages until `deadline`, and writes them as a batch; false once closed.
    pub fn pump(&self, deadline: Instant) -> bool {
        let timeout = deadline.saturating_duration_since(Instant::now());
        let sources = [(&self.socket, libc::POLLIN), (&self.bell.1, libc::POLLIN)];
        let [has_news, was_rung] = wait(sources, timeout);
        if has_news {
            // The loader writes nothing but roll calls.
            match (&self.socket).read(&mut [0; 64]) {
                Ok(1..) => self.is_asked.store(true, Ordering::Relaxed),
                _ => self.close(),
            }
        } else if was_rung && self.silence_bell() {
            wait(sources, BATCH_PERIOD.min(deadline.saturating_duration_since(Instant::now())));
            self.silence_bell();
        }
        self.drain();
        self.is_open()
    }

    /// Returns whether the connection is still open.
    fn silence_bell(&self) -> bool {
        while (&self.bell.1).read(&mut [0; 64]).is_ok_and(|bytes| bytes == 64) {}
        self.is_open()
    }
}

/// Which of the sockets became ready within `timeout`.
fn wait<const N: usize>(sockets: [(&UnixStream, i16); N], timeout: Duration) -> [bool; N] {
    let mut polled =
        sockets.map(|(socket, events)| libc::pollfd { fd: socket.as_raw_fd(), events, revents: 0 });
    let timeout_ms = timeout.as_micros().div_ceil(1000) as i32;
    // SAFETY: the pointer is to N live pollfds.
    unsafe { libc::poll(polled.as_mut_ptr(), N as libc::nfds_t, timeout_ms) };
    polled.map(|entry| entry.revents != 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stub(address: u64) -> Message {
        Message::Stub { address, size_bytes: 1, name: "x".repeat(1000) }
    }

    #[test]
    fn what_overflows_the_queue_is_counted() {
        let (ours, mut loader) = UnixStream::pair().unwrap();
        let connection = Connection::over(ours).unwrap();
        let accepted = (0..3000).filter(|address| connection.send(&stub(*address))).count() as u64;
        assert!((1000..1100).contains(&accepted), "{accepted}");
        let reader = std::thread::spawn(move || {
            let mut bytes = Vec::new();
            loader.read_to_end(&mut bytes).map(|_| bytes).unwrap()
        });
        connection.drain();
        drop(connection);
        let bytes = reader.join().unwrap();
        let mut rest = &bytes[..];
        let received: Vec<_> =
            std::iter::from_fn(|| Message::read_frame(&mut rest).unwrap()).collect();
        let lost = Message::Dropped { messages: 3000 - accepted };
        assert_eq!(received, (0..accepted).map(stub).chain([lost]).collect::<Vec<_>>());
    }

    #[test]
    fn a_loader_that_leaves_closes_the_connection() {
        let (ours, loader) = UnixStream::pair().unwrap();
        let connection = Connection::over(ours).unwrap();
        assert!(connection.pump(Instant::now()));
        drop(loader);
        assert!(!connection.pump(Instant::now() + PATIENCE));
    }

    #[test]
    fn a_loader_that_stops_reading_is_given_up() {
        let (ours, _loader) = UnixStream::pair().unwrap();
        let connection = Connection::over(ours).unwrap();
        while connection.flush() {
            connection.send(&stub(0));
        }
        assert!(!connection.pump(Instant::now()));
    }
}
