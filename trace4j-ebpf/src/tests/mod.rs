//! Seeded property tests of the code that runs in the kernel.

mod fake_jvm;
mod method_ids;
mod pairing;
mod pieces;
mod walking;
