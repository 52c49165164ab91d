//! A device with WebGPU's default limits, such as a browser gives: eight buffers, 256 threads and 16 KiB of shared memory.

use crate::generate;
use crate::simple::{Simple, ln, one_head};
use crate::support::{assert_matches, check, reference};
use attn_cases::Operation;
use attn_launch::{Attention, Config, DType, Error, Gpu, Lack};
use cubecl::client::Client;
use cubecl::future::block_on;
use cubecl_runtime::runtime::Runtime;
use cubecl_wgpu::{WgpuRuntime, WgpuSetup, wgpu};
use std::sync::LazyLock;

static GPU: LazyLock<Gpu<Client>> = LazyLock::new(|| {
    let instance = wgpu::Instance::default();
    let adapter = block_on(instance.request_adapter(&Default::default())).unwrap();
    let required_limits = wgpu::Limits::default().using_alignment(adapter.limits());
    assert_eq!(required_limits.max_storage_buffers_per_shader_stage, 8);
    let wanted = wgpu::DeviceDescriptor { required_limits, ..Default::default() };
    let (device, queue) = block_on(adapter.request_device(&wanted)).unwrap();
    let setup = WgpuSetup { backend: adapter.get_info().backend, instance, adapter, device, queue };
    Gpu::new(<WgpuRuntime>::client(&cubecl_wgpu::init_device(setup, Default::default()))).unwrap()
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
