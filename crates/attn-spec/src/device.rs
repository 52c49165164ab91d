use crate::Error;
use serde::{Deserialize, Serialize};
use std::fmt;
use strum::VariantArray;

/// The instruction set that kernels are built from, the fastest first.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    VariantArray,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", parse_err_ty = Error, parse_err_fn = unknown_target)]
#[non_exhaustive]
pub enum Target {
    /// NVIDIA sm_90: `wgmma` and TMA.
    Hopper,
    /// NVIDIA sm_80 and later: `mma.sync` and `cp.async`.
    Sm80,
    /// AMD gfx950: MFMA on waves of 64.
    Gfx950,
    /// AMD gfx942: MFMA of half the depth.
    Gfx942,
    /// AMD RDNA 3 and 4: WMMA on waves of 32.
    Rdna,
    /// Vulkan's cooperative matrices, or Apple's, through wgpu.
    Coopmat,
    /// Plain CubeCL, for any chip.
    Portable,
}

fn unknown_target(name: &str) -> Error {
    Error::invalid("target", name, "hopper, sm80, gfx950, gfx942, rdna, coopmat or portable")
}

/// A GPU's family.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Chip {
    /// An NVIDIA chip by compute capability: 90 for an H100.
    Nvidia(u32),
    /// An AMD chip by name: `gfx950` for an MI355X.
    Amd(String),
    /// Anything else that CubeCL runs on.
    Other,
}

impl fmt::Display for Chip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Nvidia(capability) => write!(f, "sm_{capability}"),
            Self::Amd(name) => f.write_str(name),
            Self::Other => f.write_str("unknown chip"),
        }
    }
}

/// The cooperative matrices of a device that wgpu reaches.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Matrices {
    /// The rows, columns and depth of a product of f16 into f32.
    pub shape: [u32; 3],
    /// The fewest and the most lanes that the driver may give a subgroup.
    pub lanes: [u32; 2],
    /// Whether bf16 has the same product.
    pub has_bf16: bool,
    /// Whether they are Apple's, through MSL. That source has never been executed, so it must be asked for.
    pub is_metal: bool,
}

/// All that planning knows of a GPU, so that a plan can be made without one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The product name.
    pub name: String,
    /// The family.
    pub chip: Chip,
    /// Streaming multiprocessors or compute units.
    pub multiprocessors: u32,
    /// The most shared memory that one block may use, in bytes.
    pub shared_memory: u32,
    /// They depend on the driver and the build, so no table names them.
    #[doc(hidden)]
    #[serde(skip)]
    pub matrices: Option<Matrices>,
    /// Likewise: the fewest lanes in a subgroup of a wgpu device, or 0 if kernels cannot use those.
    #[doc(hidden)]
    #[serde(skip)]
    pub subgroup_lanes: u32,
}

impl fmt::Display for DeviceInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, chip, multiprocessors, shared_memory, .. } = self;
        write!(f, "{name} ({chip}, {multiprocessors} multiprocessors, {} KiB shared)", shared_memory / 1024)
    }
}

impl DeviceInfo {
    /// Describes a GPU.
    #[doc(hidden)]
    pub fn new(name: impl Into<String>, chip: Chip, multiprocessors: u32, shared_memory: u32) -> Self {
        Self { name: name.into(), chip, multiprocessors, shared_memory, matrices: None, subgroup_lanes: 0 }
    }

    /// Whether this chip has the instructions of `target`.
    pub fn supports(&self, target: Target) -> bool {
        match target {
            Target::Hopper => self.chip == Chip::Nvidia(90),
            Target::Sm80 => matches!(self.chip, Chip::Nvidia(80..)),
            Target::Gfx950 | Target::Gfx942 => self.chip == Chip::Amd(target.to_string()),
            Target::Rdna => {
                matches!(&self.chip, Chip::Amd(name) if ["gfx110", "gfx115", "gfx120"].iter().any(|family| name.starts_with(family)))
            }
            Target::Coopmat => self.matrices.is_some(),
            Target::Portable => true,
        }
    }

    /// The fastest target that this chip supports.
    #[doc(hidden)]
    pub fn best_target(&self) -> Target {
        let is_unproven = self.matrices.is_some_and(|matrices| matrices.is_metal);
        let best = Target::VARIANTS.iter().copied().find(|&target| self.supports(target) && !is_unproven);
        best.unwrap_or(Target::Portable)
    }
}
