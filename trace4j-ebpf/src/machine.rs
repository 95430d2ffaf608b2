//! The traced thread, as the walker and the pairing see it.

use bytemuck::{Pod, Zeroable};

/// The user-mode registers that HotSpot's conventions give a meaning.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Registers {
    pub pc: u64,
    pub sp: u64,
    pub rbp: u64,
    pub rax: u64,
    pub rbx: u64,
    pub rdx: u64,
    pub rsi: u64,
    pub rdi: u64,
    pub r13: u64,
    pub r15: u64,
}

pub trait Machine: Copy {
    /// Gives zeros where the memory cannot be read. Zero is valid for nothing that matters, so
    /// callers need no second way to fail.
    fn read(self, address: u64, into: &mut [u8]);

    /// Calls `step` until it returns false, at most `times` times.
    fn repeat(self, times: u32, step: impl FnMut(u32) -> bool);

    #[inline(always)]
    fn value<T: Pod>(self, address: u64) -> T {
        let mut value = T::zeroed();
        self.read(address, bytemuck::bytes_of_mut(&mut value));
        value
    }

    /// A pointer on the stack, by its low six bytes. Slot windows watch the top byte of a word,
    /// and a read of that would trap in the kernel.
    #[inline(always)]
    fn stack_pointer(self, address: u64) -> u64 {
        let mut value = 0u64;
        self.read(address, &mut bytemuck::bytes_of_mut(&mut value)[..6]);
        value
    }

    #[inline(always)]
    fn code_at(self, pc: u64) -> [u8; 8] {
        self.value::<u64>(pc).to_le_bytes()
    }

    #[inline(always)]
    fn code_before(self, pc: u64) -> [u8; 8] {
        self.code_at(pc.wrapping_sub(8))
    }
}

/// `base + offset`. Addresses come from untrusted memory, so they wrap rather than overflow.
#[inline(always)]
pub fn at(base: u64, offset: u32) -> u64 {
    base.wrapping_add(u64::from(offset))
}

/// The target of a `call rel32` that ends at `return_pc`, given the eight bytes before that.
#[inline(always)]
pub fn direct_call_target(before: [u8; 8], return_pc: u64) -> Option<u64> {
    let distance = i64::from_le_bytes(before) >> 32;
    (before[3] == 0xE8).then_some(return_pc.wrapping_add_signed(distance))
}

/// `index % N`, for a power of two. The verifier needs to see the mask, which the compiler would
/// drop wherever it can prove the bound some other way.
#[inline(always)]
pub fn index_below<const N: usize>(index: u32) -> usize {
    const { assert!(N.is_power_of_two()) };
    let index = index as usize;
    // SAFETY: a read of a local that is initialised and aligned.
    (unsafe { core::ptr::read_volatile(&index) }) % N
}
