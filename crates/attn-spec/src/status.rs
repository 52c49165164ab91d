use std::fmt::{self, Display};
use std::ops::BitOr;

/// The faults that kernels met, which the host could not see without waiting.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Status(u32);

impl Status {
    /// A length, offset, position or table row was out of range.
    pub const BAD_LENGTH: Self = Self(1);
    /// A page or token id lay outside the cache.
    pub const BAD_PAGE: Self = Self(2);
    /// A slot of a cache write lay past the end of the cache.
    pub const BAD_SLOT: Self = Self(4);
    /// A cache write had a scale on the device that cannot be divided by, such as 0, and a value that is not 0.
    pub const BAD_SCALE: Self = Self(8);
    /// The driver ended a kernel's loops early, as Mesa's software Vulkan does after 65535 iterations.
    pub const CUT_SHORT: Self = Self(16);

    const FAULTS: [(Self, &str); 5] = [
        (Self::BAD_LENGTH, "a length or position out of range"),
        (Self::BAD_PAGE, "a page id out of range"),
        (Self::BAD_SLOT, "a slot out of range"),
        (Self::BAD_SCALE, "a scale that cannot be divided by"),
        (Self::CUT_SHORT, "a driver that ends long loops early, as software Vulkan does: use attn-cpu"),
    ];

    /// Each kind of fault, in the order of the words that the device has for them.
    #[doc(hidden)]
    pub fn kinds() -> [Self; 5] {
        Self::FAULTS.map(|(fault, _)| fault)
    }

    /// The device's word for one kind of fault.
    #[doc(hidden)]
    pub const fn word(self) -> usize {
        self.0.trailing_zeros() as usize
    }

    /// Whether no kernel met a fault.
    pub const fn is_ok(self) -> bool {
        self.0 == 0
    }

    /// Whether every fault in `other` was reported.
    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }
}

impl BitOr for Status {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let met = Self::FAULTS.iter().filter(|(fault, _)| self.contains(*fault)).map(|named| named.1);
        f.write_str(&if self.is_ok() { "ok".into() } else { Vec::from_iter(met).join(", and ") })
    }
}
