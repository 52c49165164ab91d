//! The chips that are emulated.

pub struct Chip {
    pub name: &'static str,
    pub multiprocessors: i32,
    pub lanes: i32,
    pub shared_bytes: usize,
    /// The models of its instructions.
    pub headers: &'static [&'static str],
}

const AMD: &str = include_str!("host/amd.h");
const BYTES: &str = include_str!("host/bytes.h");
const RDNA: &str = include_str!("host/rdna.h");

const MI355X: Chip = Chip {
    name: "gfx950",
    multiprocessors: 256,
    lanes: 64,
    shared_bytes: 160 << 10,
    headers: &[AMD, include_str!("host/gfx950.h")],
};

const MI300X: Chip = Chip {
    name: "gfx942",
    multiprocessors: 304,
    shared_bytes: 64 << 10,
    headers: &[AMD, BYTES, include_str!("host/gfx942.h")],
    ..MI355X
};

const RX_7900: Chip = Chip {
    name: "gfx1100",
    multiprocessors: 48,
    lanes: 32,
    shared_bytes: 64 << 10,
    headers: &["#define EMULATOR_RDNA 3\n", AMD, BYTES, RDNA],
};

const RX_9070: Chip = Chip {
    name: "gfx1201",
    multiprocessors: 32,
    headers: &["#define EMULATOR_RDNA 4\n", AMD, BYTES, RDNA],
    ..RX_7900
};

/// It has the instructions of the older NVIDIA chips too.
pub const H100: Chip = Chip {
    name: "sm_90a",
    multiprocessors: 132,
    lanes: 32,
    shared_bytes: 227 << 10,
    headers: &[include_str!("host/nvidia.h"), include_str!("host/hopper.h")],
};

/// The one behind HIP: that which `ATTN_EMULATOR_CHIP` names, or else a gfx950.
pub fn amd() -> &'static Chip {
    let Ok(name) = std::env::var("ATTN_EMULATOR_CHIP") else { return &MI355X };
    let named = [&MI355X, &MI300X, &RX_7900, &RX_9070].into_iter().find(|chip| chip.name == name);
    named.expect("ATTN_EMULATOR_CHIP is gfx950, gfx942, gfx1100 or gfx1201")
}
