//! What a wgpu adapter has: its matrices and subgroups, and its size, which wgpu does not tell.

use attn_kernels::{Arch, product};
use attn_spec::{DType, Matrices};
use cubecl::ir::{DeviceIdentity, DeviceProperties, features::Plane};

/// What a GPU counts as if nothing says, and a software driver.
const GUESS: u32 = 32;
const SOFTWARE: u32 = 8;
/// About the cores of each grade of Apple's chips, by the end of its name.
const APPLE: [(&str, u32); 4] = [(" Ultra", 64), (" Max", 32), (" Pro", 16), ("", 10)];

/// The products that the kernels can use, the best first.
const SHAPES: [[u32; 3]; 4] = [[16, 16, 16], [16, 8, 16], [8, 16, 16], [8, 8, 8]];
/// What their least tiles of the widest heads need.
const LEAST_SHARED_BYTES: usize = 32 << 10;

pub fn matrices(
    DeviceProperties { hardware, features, .. }: &DeviceProperties,
    is_metal: bool,
) -> Option<Matrices> {
    let has = |shape, dtype| features.matmul.cmma.contains(&product(shape, dtype));
    let lanes = [hardware.plane_size_min, hardware.plane_size_max];
    let shape = SHAPES.into_iter().find(|shape| shape[0] <= lanes[0] && has(*shape, DType::F16))?;
    let matrices = Matrices { shape, lanes, has_bf16: has(shape, DType::BF16), is_metal };
    let suits =
        Arch::with_matrices(matrices).is_some() && hardware.max_shared_memory_size >= LEAST_SHARED_BYTES;
    suits.then_some(matrices)
}

pub fn subgroup_lanes(DeviceProperties { hardware, features, .. }: &DeviceProperties) -> u32 {
    if features.plane.contains(Plane::Ops) { hardware.plane_size_min } else { 0 }
}

pub fn multiprocessors(identity: &DeviceIdentity) -> u32 {
    if identity.physical.is_none() {
        return SOFTWARE;
    }
    #[cfg(all(feature = "wgpu", any(unix, windows)))]
    if let Some((_, Some(count))) = vulkan::ADAPTERS.iter().find(|adapter| adapter.0 == identity.fingerprint)
    {
        return *count;
    }
    by_name(&identity.name)
}

fn by_name(name: &str) -> u32 {
    APPLE
        .iter()
        .find(|grade| name.starts_with("Apple M") && name.ends_with(grade.0))
        .map_or(GUESS, |grade| grade.1)
}

#[cfg(all(feature = "wgpu", any(unix, windows)))]
mod vulkan {
    use ash::{Entry, Instance, vk};
    use std::sync::LazyLock;

    /// CubeCL's fingerprint of each of Vulkan's devices, and its multiprocessors if an extension counts them.
    pub static ADAPTERS: LazyLock<Vec<(String, Option<u32>)>> = LazyLock::new(|| list().unwrap_or_default());

    fn list() -> Option<Vec<(String, Option<u32>)>> {
        let application = vk::ApplicationInfo::default().api_version(vk::API_VERSION_1_1);
        // SAFETY: the library is Vulkan's loader, and stays loaded. The instance is never destroyed either, since a loader may
        // crash if that happens while another thread makes one.
        unsafe {
            let entry = Box::leak(Box::new(Entry::load().ok()?));
            let info = vk::InstanceCreateInfo::default().application_info(&application);
            let instance = entry.create_instance(&info, None).ok()?;
            let devices = instance.enumerate_physical_devices().ok()?;
            Some(devices.into_iter().map(|device| describe(&instance, device)).collect())
        }
    }

    /// # Safety
    /// The device must be the instance's.
    unsafe fn describe(instance: &Instance, device: vk::PhysicalDevice) -> (String, Option<u32>) {
        let mut nvidia = vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV::default();
        let mut amd = vk::PhysicalDeviceShaderCoreProperties2AMD::default();
        // SAFETY: a structure is asked for only if the device has its extension, and both need Vulkan 1.1.
        let properties = unsafe {
            let extensions = instance.enumerate_device_extension_properties(device).unwrap_or_default();
            let has =
                |name| extensions.iter().any(|extension| extension.extension_name_as_c_str() == Ok(name));
            let all = vk::PhysicalDeviceProperties2::default();
            if has(vk::NV_SHADER_SM_BUILTINS_NAME) {
                instance.get_physical_device_properties2(device, &mut all.push_next(&mut nvidia));
            } else if has(vk::AMD_SHADER_CORE_PROPERTIES2_NAME) {
                instance.get_physical_device_properties2(device, &mut all.push_next(&mut amd));
            }
            instance.get_physical_device_properties(device)
        };
        let count =
            [nvidia.shader_sm_count, amd.active_compute_unit_count].into_iter().find(|count| *count > 0);
        (format!("spirv_{}_{}", properties.vendor_id, properties.device_id), count)
    }

    #[test]
    #[ignore = "needs Vulkan: cargo xtask test"]
    fn wgpu_and_vulkan_name_an_adapter_alike() {
        let gpu = crate::Gpu::wgpu(0).unwrap();
        let fingerprint = &gpu.executor().properties().identity.fingerprint;
        assert!(ADAPTERS.iter().any(|adapter| adapter.0 == *fingerprint), "{fingerprint} in {:?}", *ADAPTERS);
    }
}

#[test]
fn apple_chips_are_sized_by_their_grade() {
    let names = ["Apple M1", "Apple M4 Pro", "Apple M3 Max", "Apple M2 Ultra", "AMD Radeon Pro"];
    assert_eq!(names.map(by_name), [10, 16, 32, 64, GUESS]);
}
