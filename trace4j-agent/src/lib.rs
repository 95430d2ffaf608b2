//! The JVMTI agent, and the messages that it sends to the loader.

pub mod message;
mod scopes;
