//! The last minutes of a recording, in files that have no name, so that none outlives `top`.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::Duration;

use anyhow::{Context, Result};
use trace4j_reading::commands::input::OwnChoice;
use trace4j_reading::commands::top::Frame;

use crate::attach::{Identity, create_private};
use crate::capture::{Next, Output, Status};
use crate::recording::EXTENSION;

const FILE_AGE: Duration = Duration::from_secs(10);

/// The newest one is still filling, so a frame covers 20 to 30 s.
const FILES_SHOWN: usize = 3;

/// Five minutes, and the file that is being written.
const FILES_KEPT: usize = 31;

/// Capture never waits for the screen. What a stalled one misses is in the files.
const NEWS_HELD: usize = 64;

/// Oldest first.
#[derive(Clone, Default)]
pub struct Files(Vec<Arc<File>>);

impl Files {
    /// Paths of the newest few, which hold for as long as `self` does.
    fn newest(&self, count: usize) -> Vec<PathBuf> {
        let files = self.0.iter().skip(self.0.len().saturating_sub(count));
        files.map(|file| format!("/proc/self/fd/{}", file.as_raw_fd()).into()).collect()
    }

    pub fn frame(&self, status: Status, pid: Option<u32>, own: &OwnChoice) -> Result<Frame> {
        Frame::new(&self.newest(FILES_SHOWN), status.jvms, pid, own)
    }

    /// Copies them into a new folder, which the reading commands take as one recording. Returns
    /// what to tell the user.
    pub fn save(&self) -> String {
        let folder = jiff::ZonedDateTime::now().strftime("trace4j-%Y%m%d-%H%M%S").to_string();
        match self.copy_to(folder.as_ref()) {
            Ok(()) => format!("saved. Next: trace4j report {folder}"),
            Err(error) => format!("cannot save to {folder} in the current folder: {error}"),
        }
    }

    fn copy_to(&self, folder: &Path) -> io::Result<()> {
        let create = || DirBuilder::new().mode(0o700).create(folder);
        Identity::sudo_caller().map_or_else(create, |caller| caller.act(create))?;
        for (index, path) in self.newest(FILES_KEPT).iter().enumerate() {
            let copy = folder.join(format!("{index:02}.{EXTENSION}"));
            io::copy(&mut File::open(path)?, &mut create_private(&copy)?)?;
        }
        Ok(())
    }
}

pub enum News {
    /// The last file is still being written.
    Flushed(Files, Status),
    /// All the files are whole.
    Closed(Files),
    Note(String),
}

/// What the screen asks of capture, which looks once a second.
#[derive(Default)]
pub struct Requests {
    should_stop: AtomicBool,
    should_close_file: AtomicBool,
}

impl Requests {
    pub fn stop(&self) {
        self.should_stop.store(true, Ordering::Relaxed);
    }

    pub fn should_stop(&self) -> bool {
        self.should_stop.load(Ordering::Relaxed)
    }

    pub fn close_file(&self) {
        self.should_close_file.store(true, Ordering::Relaxed);
    }
}

pub struct History<'a> {
    files: Files,
    /// Since the start of the capture.
    opened_at: Duration,
    requests: &'a Requests,
    news: SyncSender<News>,
}

impl<'a> History<'a> {
    pub fn new(requests: &'a Requests) -> (Self, Receiver<News>) {
        let (news, receiver) = sync_channel(NEWS_HELD);
        (Self { files: Files::default(), opened_at: Duration::ZERO, requests, news }, receiver)
    }

    /// Also tells the screen that there is no more news.
    pub fn into_files(self) -> Files {
        self.files
    }

    fn tell(&self, news: News) {
        let _ = self.news.try_send(news);
    }
}

impl Output for History<'_> {
    fn open(&mut self) -> Result<File> {
        let folder = std::env::temp_dir();
        let file = tempfile::tempfile_in(&folder)
            .with_context(|| format!("cannot create a file in {}", folder.display()))?;
        self.files.0.push(file.try_clone()?.into());
        self.files.0.drain(..self.files.0.len().saturating_sub(FILES_KEPT));
        Ok(file)
    }

    fn flushed(&mut self, status: &Status) -> Next {
        if self.requests.should_stop() {
            return Next::Stop;
        }
        self.tell(News::Flushed(self.files.clone(), *status));
        let is_asked = self.requests.should_close_file.swap(false, Ordering::Relaxed);
        if !is_asked && status.elapsed < self.opened_at + FILE_AGE {
            return Next::Continue;
        }
        self.opened_at = status.elapsed;
        Next::Rotate
    }

    fn closed(&mut self, outcome: io::Result<()>) -> Result<()> {
        let folder = std::env::temp_dir();
        outcome.with_context(|| format!("cannot write the recording in {}", folder.display()))?;
        self.tell(News::Closed(self.files.clone()));
        Ok(())
    }

    fn note(&mut self, text: &str) {
        self.tell(News::Note(text.into()));
    }
}
