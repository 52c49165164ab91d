//! The kernels as plain, hashable data, and their way into CubeCL or to C++ source.

use super::copy::{self, CopyBlueprint, CopyScalars, CopySlices};
use super::index::{self, IndexArgs, IndexBlueprint};
use super::merge::{self, MergeBlueprint, MergeScalars, Partial};
use super::plan::{self, PlanBlueprint};
use super::top_k::{self, TopKBlueprint, TopKScalars, TopKSlices};
use super::write::{self, WriteArgs, WriteBlueprint};
use super::{attend, blueprint::Blueprint};
use crate::abi::{
    Args, FLAT_THREADS, PLAN_THREADS, PlanScalars, PlanSlices, PrefixScalars, Problem, Rows,
    declare::{Builder, Words, sequence, slice},
};
use crate::chip::{Arch, product};
use attn_spec::{DType, Error, Result};
use cubecl::ir::settings::Dim3;
use cubecl::ir::{DeviceIdentity, HardwareProperties, MemoryDeviceProperties};
use cubecl::prelude::*;
use cubecl::server::MetadataBindingInfo;
use cubecl_cpp::shared::{CompilationOptions, CppCompiler};
use cubecl_cpp::target::{Cuda, Hip, Metal};
use cubecl_runtime::compiler::Compiler;

/// A kernel. Its arguments are its tensor maps, then its buffers, then one block of scalars.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(clippy::large_enum_variant, reason = "a kernel is plain data, which can be copied")]
pub enum Kernel {
    /// Lists the items of a batch's shared prefixes. It takes the arguments of the next, and then its own.
    FindPrefixes(PlanBlueprint),
    /// Lists a batch's work items.
    Plan(PlanBlueprint),
    /// Finds which of their tiles are hidden. It takes the arguments of the next, but no tensor maps.
    Survey(Blueprint),
    /// Runs them.
    Attend(Blueprint),
    /// Merges their splits, where blocks do not do that as they go. It takes the same arguments, but no tensor maps.
    MergeSplits(Problem, Arch),
    /// Writes tokens into a cache.
    Write(WriteBlueprint),
    /// Copies pages.
    CopyPages(CopyBlueprint),
    /// Merges results.
    Merge(MergeBlueprint),
    /// Scores keys with an indexer.
    Index(IndexBlueprint),
    /// Lists the best of each row's scores.
    TopK(TopKBlueprint),
}

/// A kernel as CubeCL launches it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Instance {
    /// What it does.
    pub kernel: Kernel,
    /// A bit for each of its buffers, which is set if that has no binding. The launch must never touch those.
    pub unbound: u64,
}

/// A C++ dialect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// For NVRTC.
    Cuda,
    /// For HIPRTC, as CubeCL's runtime launches it: with the scalars in device memory.
    Hip,
    /// For HIPRTC, with the scalars passed by value, as they are on CUDA.
    HipByValue,
    /// The Metal Shading Language, as CubeCL's runtime would compile it.
    Metal,
}

/// A kernel's C++ source, which needs no header on CUDA.
#[derive(Clone, Debug)]
pub struct Source {
    /// The text.
    pub text: String,
    /// The dynamic shared memory to launch it with.
    pub shared_bytes: usize,
}

impl Kernel {
    /// The name of the entry point.
    pub fn entry_point(&self) -> &'static str {
        match self {
            Self::FindPrefixes(_) => "attn_find_prefixes",
            Self::Plan(_) => "attn_plan",
            Self::Survey(_) => "attn_survey",
            Self::Attend(_) => "attn_attend",
            Self::MergeSplits(..) => "attn_merge_splits",
            Self::Write(_) => "attn_write",
            Self::CopyPages(..) => "attn_copy_pages",
            Self::Merge(_) => "attn_merge",
            Self::Index(_) => "attn_index",
            Self::TopK(_) => "attn_top_k",
        }
    }

    /// The threads in a block.
    pub fn threads(&self) -> u32 {
        match self {
            Self::FindPrefixes(_) | Self::Plan(_) => PLAN_THREADS,
            Self::Attend(bp) => bp.block().threads(),
            Self::Index(bp) => bp.block().threads(),
            Self::TopK(bp) => bp.threads,
            _ => FLAT_THREADS,
        }
    }

    /// Whether it waits for the kernel before it by itself, and so may be launched while that still runs.
    pub fn may_start_early(&self) -> bool {
        match self {
            Self::Attend(Blueprint { arch, .. }) | Self::MergeSplits(_, arch) => arch.has_pdl,
            Self::Write(bp) => bp.arch.has_pdl,
            _ => false,
        }
    }

    /// The type of an index into a buffer.
    pub fn addressing(&self) -> AddressType {
        let wide = match self {
            Self::FindPrefixes(_) | Self::Plan(_) => false,
            Self::Survey(Blueprint { arch, .. })
            | Self::Attend(Blueprint { arch, .. })
            | Self::MergeSplits(_, arch)
            | Self::Write(WriteBlueprint { arch, .. })
            | Self::CopyPages(CopyBlueprint { arch, .. })
            | Self::Index(IndexBlueprint { arch, .. })
            | Self::TopK(TopKBlueprint { arch, .. })
            | Self::Merge(MergeBlueprint { arch, .. }) => arch.has_wide_addresses,
        };
        if wide { AddressType::U64 } else { AddressType::U32 }
    }

    /// The last argument: the scalars, then the buffers' lengths, which only a checking runtime reads.
    pub fn pack(
        &self,
        scalars: &[u32],
        tensor_maps: usize,
        lengths: impl Iterator<Item = usize>,
    ) -> MetadataBindingInfo {
        let mut info = cubecl::InfoBuilder::default();
        info.scalars.push_raw(bytemuck::cast_slice(scalars), ElemType::UInt(cubecl::ir::UIntKind::U32));
        for _ in 0..tensor_maps {
            info.metadata.register_tensor(0, [0usize; 0].into(), [0usize; 0].into(), self.addressing());
        }
        lengths.for_each(|len| info.metadata.register_buffer(len as u64, self.addressing()));
        info.finish(self.addressing())
    }

    /// Generates the source, with no device or runtime.
    pub fn source(&self, dialect: Dialect) -> Result<Source> {
        let failed = |error| Error::Device(format!("{} did not compile: {error}", self.entry_point()));
        let definition = define_kernel(&Instance { kernel: *self, unbound: 0 }).map_err(failed)?;
        let mut options = CompilationOptions::default();
        options.supports_features.grid_constants = matches!(dialect, Dialect::Cuda | Dialect::HipByValue);
        let compiled = match dialect {
            Dialect::Cuda => CppCompiler::<Cuda>::default().compile(definition, &options),
            Dialect::Metal => CppCompiler::<Metal>::default().compile(definition, &options),
            Dialect::Hip | Dialect::HipByValue => CppCompiler::<Hip>::default()
                .compile(definition, &CompilationOptions { warp_size: 64, ..options }),
        };
        compiled
            .map(|kernel| Source { text: kernel.source, shared_bytes: kernel.shared_memory_size })
            .map_err(failed)
    }

    fn dim(&self) -> Dim3 {
        CubeDim::new_1d(self.threads()).into()
    }
}

impl KernelMetadata for Instance {
    fn id(&self) -> KernelId {
        let id = KernelId::new::<Self>().info(*self).mode(ExecutionMode::Unchecked);
        id.cube_dim(self.kernel.dim()).address_type(self.kernel.addressing())
    }

    fn address_type(&self) -> ElemType {
        self.kernel.addressing().unsigned_type()
    }
}

impl CubeKernel for Instance {
    fn define(&self) -> KernelDefinition {
        let Self { kernel, unbound } = *self;
        let settings = KernelSettings::new(kernel.dim(), ExecutionMode::Unchecked, kernel.addressing());
        let mut builder =
            Builder { kernel: KernelBuilder::new(settings.kernel_name(kernel.entry_point())), unbound };
        builder.device_properties(&any_device(&kernel));
        match kernel {
            Kernel::FindPrefixes(PlanBlueprint { arch, is_general }) => {
                let (mut slices, scalars) =
                    (PlanSlices::declare(&mut builder), PlanScalars::declare_for(&mut builder, is_general));
                let table = slice::<u32>(&mut builder);
                let room = PrefixScalars::declare(&mut builder);
                plan::find_prefixes::expand(&builder.scope, &mut slices, &scalars, &table, &room, arch);
            }
            Kernel::Plan(PlanBlueprint { arch, is_general }) => {
                let (mut slices, scalars) =
                    (PlanSlices::declare(&mut builder), PlanScalars::declare_for(&mut builder, is_general));
                plan::plan::expand(&builder.scope, &mut slices, &scalars, arch);
            }
            Kernel::Survey(bp) => {
                let mut args = Args::declare(&mut builder, bp.problem);
                attend::survey_all::expand(&builder.scope, &mut args, bp.block());
            }
            Kernel::Attend(bp) => {
                let mut args = Args::declare(&mut builder, bp.problem);
                attend::attend::expand(&builder.scope, &mut args, bp.block());
            }
            Kernel::MergeSplits(problem, arch) => {
                let mut args = Args::declare(&mut builder, problem);
                attend::merge_all::expand(&builder.scope, &mut args, arch);
            }
            Kernel::Write(bp) => {
                let mut args = WriteArgs::declare(&mut builder, bp);
                write::write::expand(&builder.scope, &mut args);
            }
            Kernel::CopyPages(bp) => {
                let (slices, scalars) =
                    (CopySlices::declare(&mut builder), CopyScalars::declare(&mut builder));
                let [source, mut target] = bp.rows.map(|ty| Rows::declare(&mut builder, ty));
                copy::copy::expand(&builder.scope, &source, &mut target, &slices, &scalars, bp);
            }
            Kernel::Index(bp) => {
                let mut args = IndexArgs::declare(&mut builder, bp);
                index::index::expand(&builder.scope, &mut args, bp.block());
            }
            Kernel::TopK(bp) => {
                let (mut slices, scalars) =
                    (TopKSlices::declare(&mut builder), TopKScalars::declare(&mut builder));
                top_k::top_k::expand(&builder.scope, &mut slices, &scalars, bp);
            }
            Kernel::Merge(bp) => {
                let scalars = MergeScalars::declare(&mut builder);
                let mut result = Partial::declare(&mut builder, bp.out);
                let parts = sequence(&mut builder, bp.parts.into_iter().flatten(), Partial::declare);
                merge::merge::expand(&builder.scope, &mut result, &parts, &scalars, bp);
            }
        }
        let mut definition = builder.kernel.build();
        // Tensor maps would otherwise bring a buffer of shapes, to be uploaded for every launch.
        definition.info.has_dynamic_meta = false;
        definition
    }
}

/// CubeCL asks for a device while it expands a kernel. These kernels depend on their blueprints alone.
fn any_device(kernel: &Kernel) -> DeviceProperties {
    let hardware = HardwareProperties {
        load_width: 128,
        vector_register_count: None,
        plane_size_min: 1,
        plane_size_max: 64,
        max_bindings: u32::MAX,
        max_shared_memory_size: usize::MAX,
        max_cube_count: (u32::MAX, u32::MAX, u32::MAX),
        max_units_per_cube: 1024,
        max_cube_dim: (1024, 1, 1),
        num_streaming_multiprocessors: None,
        num_tensor_cores: None,
        min_tensor_cores_dim: None,
        num_cpu_cores: None,
        last_level_cache_size: None,
        max_vector_size: VectorSize::MAX,
        cube_mma_reserved_shared_memory: 0,
    };
    let identity = DeviceIdentity { name: String::new(), fingerprint: String::new(), physical: None };
    let (memory, timing) = (MemoryDeviceProperties::new(u64::MAX, 16), cubecl::profile::TimingMethod::Device);
    let mut properties = DeviceProperties::new(Default::default(), memory, hardware, timing, identity);
    cubecl_cpp::register_supported_types(&mut properties);
    if let Kernel::Attend(Blueprint { arch: Arch { matrices: Some(matrices), .. }, .. }) = kernel {
        properties
            .features
            .matmul
            .cmma
            .extend([DType::F16, DType::BF16].map(|dtype| product(matrices.shape, dtype)));
    }
    properties
}
