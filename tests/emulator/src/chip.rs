//! The chips that are emulated.

pub struct Chip {
    pub name: &'static str,
    pub multiprocessors: i32,
    pub lanes: i32,
    pub shared_bytes: usize,
    /// The models of its instructions.
    pub headers: [&'static str; 2],
}

const AMD: &str = include_str!("host/amd.h");

const MI355X: Chip = Chip {
    name: "gfx950",
    multiprocessors: 256,
    lanes: 64,
    shared_bytes: 160 << 10,
    headers: [AMD, include_str!("host/gfx950.h")],
};

const MI300X: Chip = Chip {
    name: "gfx942",
    multiprocessors: 304,
    shared_bytes: 64 << 10,
    headers: [AMD, include_str!("host/gfx942.h")],
    ..MI355X
};

/// It has the instructions of the older NVIDIA chips too.
pub const H100: Chip = Chip {
    name: "sm_90a",
    multiprocessors: 132,
    lanes: 32,
    shared_bytes: 227 << 10,
    headers: [include_str!("host/nvidia.h"), include_str!("host/hopper.h")],
};

/// The one behind HIP: that which `ATTN_EMULATOR_CHIP` names, or else a gfx950.
pub fn amd() -> &'static Chip {
    let Ok(name) = std::env::var("ATTN_EMULATOR_CHIP") else { return &MI355X };
    let named = [&MI355X, &MI300X].into_iter().find(|chip| chip.name == name);
    named.expect("ATTN_EMULATOR_CHIP is gfx950 or gfx942")
}
