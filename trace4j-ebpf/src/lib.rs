//! What runs in the kernel, apart from the glue in `programs/`: the stack walker, the pairing of
//! entries with exits, and the types that the loader shares with them.
//!
//! Memory is read through [`machine::Machine`], so host tests run the very same code. It is
//! written for the eBPF verifier: no panic paths, masked indices, and state kept in maps rather
//! than in the 512 bytes of stack.
#![cfg_attr(not(test), no_std)]

/// An enumeration that crosses the kernel boundary, where any bit pattern has to be valid.
macro_rules! shared_enum {
    ($(#[$doc:meta])* $name:ident { $($(#[$item_doc:meta])* $item:ident = $value:expr,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        #[derive(bytemuck::Pod, bytemuck::Zeroable)]
        #[repr(transparent)]
        pub struct $name(pub u32);

        impl $name {
            $($(#[$item_doc])* pub const $item: Self = Self($value);)*
        }
    };
}

pub mod blob;
pub mod classify;
pub mod hash;
pub mod infer;
pub mod layout;
pub mod machine;
pub mod meter;
pub mod patrol;
pub mod ration;
pub mod records;
pub mod tables;
pub mod walk;
pub mod window;
pub mod work;

#[cfg(test)]
mod tests;
