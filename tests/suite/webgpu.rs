//! A device with WebGPU's default limits, such as a browser gives: eight buffers, 256 threads and 16 KiB of shared memory.

use crate::generate;
use crate::simple::{Simple, ln, one_head};
use crate::support::{assert_matches, check, reference};
use attn_cases::Operation;
use attn_launch::{Attention, Config, DType, Error, Gpu, Lack};
use cubecl::client::Client;
use cubecl::future::block_on;
use cubecl::server::ServerUtilities;
use cubecl_common::device::{Device, ServiceId};
use cubecl_server::allocator::ContiguousMemoryLayoutPolicy;
use cubecl_wgpu::{WgpuDevice, WgpuDeviceKind, WgpuServer, WgslCompiler, wgpu};
use std::sync::LazyLock;

/// CubeCL's own way to take over a device would compile SPIR-V for it.
static GPU: LazyLock<Gpu<Client>> = LazyLock::new(|| {
    let adapter = block_on(wgpu::Instance::default().request_adapter(&Default::default())).unwrap();
    let limits = wgpu::Limits::default().using_alignment(adapter.limits());
    assert_eq!(limits.max_storage_buffers_per_shader_stage, 8);
    let mut properties = Gpu::wgsl(0).unwrap().executor().properties().clone();
    properties.hardware.max_bindings = limits.max_storage_buffers_per_shader_stage - 1;
    properties.hardware.max_shared_memory_size = limits.max_compute_workgroup_storage_size as usize;
    properties.features.plane.clear();
    properties.memory.max_page_size = limits.max_storage_buffer_binding_size;
    let wanted = wgpu::DeviceDescriptor { required_limits: limits, ..Default::default() };
    let (device, queue) = block_on(adapter.request_device(&wanted)).unwrap();

    type Server = WgpuServer<WgslCompiler>;
    let (id, memory) = (WgpuDevice::new(WgpuDeviceKind::Existing(0)).to_id(), properties.memory.clone());
    let (service, layout) =
        (ServiceId::of::<Server>(id), ContiguousMemoryLayoutPolicy::new(memory.alignment as usize));
    let (utilities, captures) = ServerUtilities::init(
        service,
        "wgpu<wgsl>",
        properties,
        Default::default(),
        Default::default(),
        layout,
    );
    let (backend, timing) = (adapter.get_info().backend, cubecl::profile::TimingMethod::System);
    let server = Server::new(
        memory,
        Default::default(),
        Default::default(),
        device,
        queue,
        32,
        backend,
        timing,
        utilities,
        captures,
    );
    Gpu::new(Client::init(id, server)).unwrap()
});

fn model() -> Config {
    Config::new(DType::BF16, 8, 2, 128).with_page_size(16).with_causal(true)
}

/// The keys are split and a prefix is shared, so every part of the workspace but the segments' is in use.
#[test]
#[ignore = "needs Vulkan: cargo xtask test"]
fn wgpu_a_paged_step_fits_with_any_plan_on_any_thread() {
    let case = generate::with_prefixes(model(), &[(1, 2600), (2, 900), (1, 700)], &[(0, 0), (0, 640)]);
    check("a lent plan", &case, &*GPU);

    let Operation::Attend { config, batch, operands } = &case.operation else { unreachable!() };
    let (attention, lists) = (Attention::new(&GPU, config.clone()).unwrap(), case.upload(&GPU).unwrap());
    let plan = attention.plan_owned(batch.map(|id| lists[*id].clone())).unwrap();
    let run = || {
        let buffers = case.upload(&GPU).unwrap();
        attention.run(&plan, &operands.map(|id| &buffers[*id])).unwrap();
        let results = [GPU.download(&buffers[operands.out.buffer]).unwrap()];
        assert_matches("an owned plan", &case, &results, &reference(&case));
    };
    run();
    std::thread::scope(|scope| scope.spawn(run).join().unwrap());
}

#[test]
#[ignore = "needs Vulkan: cargo xtask test"]
fn wgpu_an_append_fits() {
    let mut case = generate::append(0);
    let Operation::Append(append) = &mut case.operation else { unreachable!() };
    (append.k_scale, append.v_scale) = (1.0.into(), 1.0.into());
    check("an append", &case, &*GPU);
}

#[test]
#[ignore = "needs Vulkan: cargo xtask test"]
fn wgpu_dense_keys_leave_room_for_one_more_tensor() {
    let mut case = Simple::dense(one_head(), 1, 1, 200);
    case.set_values(&[], 3.0);
    case.clone().expect_rows(&*GPU, &[(3.0, ln(200))]);

    case.operands.mask = Some(case.buffers.tabulate(DType::Bool, &[1, 1, 1, 200], |key| f64::from(key < 50)));
    let buffers = case.clone().into_case().upload(&GPU).unwrap();
    let refusal =
        GPU.attend(&case.config, &case.batch.map(|id| &buffers[*id]), &case.operands.map(|id| &buffers[*id]));
    let text = "the call binds 9 buffers: this device allows 8";
    assert_eq!(refusal, Err(Error::Unsupported(Lack::Capacity(text.into()))));

    case.operands.lse = None;
    check("a mask", &case.into_case(), &*GPU);
}
