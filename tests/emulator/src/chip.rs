//! The chip that this process emulates: the one that `ATTN_EMULATOR_CHIP` names, or else the first.

pub struct Chip {
    pub name: &'static str,
    pub compute_units: i32,
    pub lds_bytes: usize,
    /// The models of the instructions that are its own.
    pub header: &'static str,
}

/// An MI355X and an MI300X.
const CHIPS: [Chip; 2] = [
    Chip { name: "gfx950", compute_units: 256, lds_bytes: 160 << 10, header: include_str!("host/gfx950.h") },
    Chip { name: "gfx942", compute_units: 304, lds_bytes: 64 << 10, header: include_str!("host/gfx942.h") },
];

pub fn chip() -> &'static Chip {
    let Ok(name) = std::env::var("ATTN_EMULATOR_CHIP") else { return &CHIPS[0] };
    CHIPS.iter().find(|chip| chip.name == name).expect("ATTN_EMULATOR_CHIP is gfx950 or gfx942")
}
