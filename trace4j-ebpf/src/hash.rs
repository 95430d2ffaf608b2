//! Hashing that is cheap enough for every frame of a stack.

/// Large and odd, so that different words keep different products.
pub const MIXING_FACTOR: u64 = 0x9E37_79B9_7F4A_7C15;

/// The high bits are the well mixed ones.
#[inline(always)]
pub fn mix(hash: u64, value: u64) -> u64 {
    (hash.rotate_left(23) ^ value).wrapping_mul(MIXING_FACTOR)
}
