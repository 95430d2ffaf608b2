//! Turns addresses into names.

pub mod native;
