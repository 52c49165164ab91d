use std::fmt::{self, Display};

bitflags::bitflags! {
    /// The faults that kernels met, which the host could not see without waiting.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Status: u32 {
        /// A length, offset, position, table row or listed key was out of range.
        const BAD_LENGTH = 1;
        /// A page or token id lay outside the cache.
        const BAD_PAGE = 2;
        /// A slot of a cache write lay past the end of the cache.
        const BAD_SLOT = 4;
        /// A cache write had a scale on the device that cannot be divided by, such as 0, and a value that is not 0.
        const BAD_SCALE = 8;
        /// The driver ended a kernel's loops early, as Mesa's software Vulkan does after 65535 iterations.
        const CUT_SHORT = 16;
    }
}

impl Status {
    const FAULTS: [(Self, &str); 5] = [
        (Self::BAD_LENGTH, "a length or position out of range"),
        (Self::BAD_PAGE, "a page id out of range"),
        (Self::BAD_SLOT, "a slot out of range"),
        (Self::BAD_SCALE, "a scale that cannot be divided by"),
        (Self::CUT_SHORT, "a driver that ends long loops early, as software Vulkan does: use attn-cpu"),
    ];

    /// The device's word for one kind of fault.
    #[doc(hidden)]
    pub const fn word(self) -> usize {
        self.bits().trailing_zeros() as usize
    }

    /// Whether no kernel met a fault.
    pub const fn is_ok(self) -> bool {
        self.is_empty()
    }
}

impl Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let met = Self::FAULTS.iter().filter(|(fault, _)| self.contains(*fault)).map(|named| named.1);
        f.write_str(&if self.is_ok() { "ok".into() } else { Vec::from_iter(met).join(", and ") })
    }
}
