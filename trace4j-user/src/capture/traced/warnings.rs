//! Tells the user, once for each JVM, of each limit that keeps calls from being seen.

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Limit {
    Descriptors,
    Registers,
    ThreadTable,
    ShortThreads,
    Budget,
    Upkeep,
    Churn,
    Turns,
    Faults,
    Graal,
    VirtualThreadsWithoutAgent,
    VirtualThreadsRefused,
    VirtualThreadsTooFrequent,
}

impl Limit {
    fn warning(self) -> &'static str {
        match self {
            Self::Descriptors => {
                "warning: some threads go unwatched, as each takes up to four descriptors and at \
                 most 4,096 can be watched at once; raise the hard limit with ulimit -n"
            }
            Self::Registers => {
                "warning: some threads go unwatched, as their debug registers are taken; stop the \
                 debugger or the other tracer"
            }
            Self::ThreadTable => {
                "warning: some threads go unwatched, as the kernel's table of threads has no room \
                 for them; trace fewer JVMs at once"
            }
            Self::ShortThreads => {
                "warning: many calls run on threads that end before they can be watched, so counts \
                 rest on the samples; record for longer, or raise --frequency"
            }
            Self::Budget => {
                "watching for every named call would exceed the budget, so they are sampled; a \
                 higher --budget times more"
            }
            Self::Upkeep => {
                "catching slow calls and taking samples leave little of the budget, or none, so \
                 fewer calls are timed; a higher --budget times more"
            }
            Self::Churn => {
                "warning: threads or classes come and go faster than the budget can follow, so \
                 short threads go unwatched and new code is found late; raise --budget"
            }
            Self::Turns => {
                "the named methods take turns on each thread, so only some calls of each are \
                 timed; name one method to time them all"
            }
            Self::Faults => {
                "warning: counting this JVM's page faults takes more than the budget allows; raise \
                 --budget. If they were the --event, the CPU clock now takes its place"
            }
            Self::Graal => "this JVM compiles with Graal, whose code is shown as the tier C2",
            Self::VirtualThreadsWithoutAgent => {
                "warning: slow calls on virtual threads are not caught without the agent"
            }
            Self::VirtualThreadsRefused => {
                "warning: slow calls on virtual threads are not caught, as the JVM refuses the \
                 agent their events"
            }
            Self::VirtualThreadsTooFrequent => {
                "warning: slow calls on virtual threads are not caught while those start or yield \
                 too often for the budget; raise --budget"
            }
        }
    }
}

#[derive(Default)]
pub struct Warnings {
    said: Vec<Limit>,
    waiting: Vec<String>,
}

impl Warnings {
    pub(super) fn hit(&mut self, limit: Limit) {
        if !self.said.contains(&limit) {
            self.said.push(limit);
            self.waiting.push(limit.warning().into());
        }
    }

    pub(super) fn extend(&mut self, texts: Vec<String>) {
        self.waiting.extend(texts);
    }

    pub fn take(&mut self) -> Vec<String> {
        std::mem::take(&mut self.waiting)
    }
}
