//! The encoding of one record. `docs/recording-format.md` has the rules for adding to it.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::model::{JvmId, MethodId, Record};
use super::other_costs::OtherCosts;
use super::pod::Pod;
use super::sampling::{Draw, Reach, SampleContext};
use super::slow::SlowCall;
use super::throttled::Throttled;

/// The variants of [`Record`] have the kinds up to this, in their order.
const LAST_PUBLIC_KIND: u32 = 15;
const REACH_KIND: u32 = 16;
const SLOW_CALL_KIND: u32 = 17;
const UNMOUNTED_KIND: u32 = 18;
const ORIGIN_KIND: u32 = 19;
const POD_KIND: u32 = 20;
const THROTTLED_KIND: u32 = 21;
const OTHER_COSTS_KIND: u32 = 22;

/// A record with what only the library itself reads.
#[derive(Clone, Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "nearly all entries are of the large one")]
pub(crate) enum Entry {
    Record(Record, Extra),
    Reach(Reach),
    SlowCall(SlowCall),
    /// So many untimed calls of a method vanished from a carrier of virtual threads.
    Unmounted((JvmId, MethodId, u32)),
    /// A top-level class, with the pid of a JVM and the jar or folder that it loaded it from.
    Origin((String, (u32, String))),
    Pod((JvmId, Pod)),
    Throttled(Throttled),
    OtherCosts(OtherCosts),
}

/// What follows a record's public fields.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Extra {
    None,
    OfWindow(Draw),
    OfSample(SampleContext),
}

impl Extra {
    pub(super) fn draw(self) -> Option<Draw> {
        if let Self::OfWindow(draw) = self { Some(draw) } else { None }
    }

    pub(super) fn context(self) -> SampleContext {
        if let Self::OfSample(context) = self { context } else { SampleContext::default() }
    }

    fn take(record: &Record, rest: &mut &[u8]) -> postcard::Result<Self> {
        Ok(match record {
            _ if rest.is_empty() => Self::None,
            Record::Window(_) => {
                let draw = take(rest)?;
                let span = take_if_left(rest)?.flatten();
                Self::OfWindow(Draw { span, ..draw })
            }
            Record::Sample(_) => Self::OfSample(take(rest)?),
            _ => Self::None,
        })
    }
}

impl Entry {
    pub(super) fn append_to(&self, out: &mut Vec<u8>) {
        let body = match self {
            Self::Record(record, Extra::None) => encoded(record),
            Self::Record(record, Extra::OfWindow(draw)) => encoded(&(record, draw, draw.span)),
            Self::Record(record, Extra::OfSample(context)) => encoded(&(record, context)),
            Self::Reach(reach) => encoded(&(REACH_KIND, reach)),
            Self::SlowCall(call) => match &call.served {
                Some(served) => encoded(&(SLOW_CALL_KIND, call, served)),
                None => encoded(&(SLOW_CALL_KIND, call)),
            },
            Self::Origin(origin) => encoded(&(ORIGIN_KIND, origin)),
            Self::Pod(pod) => encoded(&(POD_KIND, pod)),
            Self::Throttled(throttled) => encoded(&(THROTTLED_KIND, throttled)),
            Self::OtherCosts(costs) => encoded(&(OTHER_COSTS_KIND, costs)),
            Self::Unmounted(calls) => encoded(&(UNMOUNTED_KIND, calls)),
        };
        out.extend(encoded(&body.len()));
        out.extend(body);
    }

    /// Takes one record off `bytes`. `None` for a kind that a later release has added.
    pub(super) fn take(bytes: &mut &[u8], version: u32) -> postcard::Result<Option<Self>> {
        if version == 1 {
            return Ok(Some(Self::Record(take(bytes)?, Extra::None)));
        }
        let length: usize = take(bytes)?;
        let body = bytes.split_off(..length).ok_or(postcard::Error::DeserializeUnexpectedEnd)?;
        // What is left of the body afterwards are fields that a later release has added.
        Ok(match postcard::take_from_bytes(body)? {
            (..=LAST_PUBLIC_KIND, _) => {
                let (record, mut rest) = postcard::take_from_bytes(body)?;
                let extra = Extra::take(&record, &mut rest)?;
                Some(Self::Record(record, extra))
            }
            (REACH_KIND, mut fields) => Some(Self::Reach(take(&mut fields)?)),
            (SLOW_CALL_KIND, mut fields) => {
                let call = take(&mut fields)?;
                let served = take_if_left(&mut fields)?;
                Some(Self::SlowCall(SlowCall { served, ..call }))
            }
            (ORIGIN_KIND, mut fields) => Some(Self::Origin(take(&mut fields)?)),
            (POD_KIND, mut fields) => Some(Self::Pod(take(&mut fields)?)),
            (THROTTLED_KIND, mut fields) => Some(Self::Throttled(take(&mut fields)?)),
            (OTHER_COSTS_KIND, mut fields) => Some(Self::OtherCosts(take(&mut fields)?)),
            (UNMOUNTED_KIND, mut fields) => Some(Self::Unmounted(take(&mut fields)?)),
            _ => None,
        })
    }
}

fn encoded(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("a record always fits in a vector")
}

fn take<T: DeserializeOwned>(bytes: &mut &[u8]) -> postcard::Result<T> {
    let (value, rest) = postcard::take_from_bytes(bytes)?;
    *bytes = rest;
    Ok(value)
}

/// For a field at the end of a record, which may be missing.
fn take_if_left<T: DeserializeOwned>(bytes: &mut &[u8]) -> postcard::Result<Option<T>> {
    (!bytes.is_empty()).then(|| take(bytes)).transpose()
}
