//! The handles as an engine holds them: in a struct, cloned, and on several threads.

use crate::devices::On;
use crate::errors::mistake;
use crate::simple::{Simple, one_head};
use crate::support::described;
use crate::trees::siblings;
use attn_launch::{
    Attention, Batch, Cache, Config, DType, DeviceBuffer, Driver, Error, Executor, Gpu, LseBase, Mistake,
    PageOrder, Plan, Queries, Target,
};
use attn_ref::number::decode;
use cubecl::client::Client;
use std::fmt::Debug;

const fn is_shareable<T: Debug + Send + Sync + 'static>() {}
const fn is_handle<T: Clone + Debug + Send + Sync + 'static>() {}

const fn has_handles<E: Executor>() {
    is_handle::<(Gpu<E>, Attention<E>, Plan<'static, E>)>();
    is_shareable::<Cache<E::Buffer>>();
}

const _: () = {
    has_handles::<Client>();
    has_handles::<Driver>();
    is_handle::<(Driver, Config, Error)>();
    is_shareable::<DeviceBuffer>();
};

pub fn numbers(bytes: &[u8]) -> Vec<f64> {
    bytes.chunks(2).map(|element| decode(DType::BF16, element)).collect()
}

#[test]
fn handles_outlive_what_they_were_made_from_and_print_it() {
    let attention = Attention::new(&described("H100"), one_head()).unwrap();
    let plan = attention.clone().plan_owned(Batch::dense(3, 1, 777)).unwrap();
    let printed = format!("{attention:?} {plan:?}");
    assert!(
        ["H100", "Hopper", "head_size: 64", "len: 777"].iter().all(|part| printed.contains(part)),
        "{printed}"
    );
    assert_eq!(attention.gpu().executor().take_launches().len(), 1);
}

#[test]
fn a_plan_serves_the_clones_of_its_gpu_and_configs_that_plan_alike() {
    let (gpu, case, mut workspace) = (described("H100"), Simple::dense(one_head(), 1, 1, 9), usize::MAX);
    let (batch, operands) = (case.batch.map(|_| &usize::MAX), case.operands.map(|_| &usize::MAX));
    let attention = Attention::new(&gpu, one_head()).unwrap();
    // A plan that is no longer used holds no borrow, though it is still in scope.
    let _earlier = attention.plan(&batch, &mut workspace).unwrap();
    let plan = attention.plan(&batch, &mut workspace).unwrap();

    let run = |gpu: &Gpu<_>, config| Attention::new(gpu, config)?.run(&plan, &operands);
    assert_eq!(
        run(&gpu.clone(), one_head().with_scale(0.5).with_soft_cap(9.0).with_lse_base(LseBase::Two)),
        Ok(())
    );
    for refused in [
        run(&described("H100"), one_head()),
        run(&gpu.clone().with_target(Target::Sm80).unwrap(), one_head()),
        run(&gpu, one_head().with_causal(true)),
        run(&gpu, one_head().with_window_left(4)),
    ] {
        assert_eq!(mistake(refused), ("plan".into(), Mistake::Foreign));
    }
}

/// The scores are 0 and 64 times the scale, and the values 0 and 1.
fn a_run_takes_its_own_attentions_scale(on: On) {
    let (gpu, mut case) = (on.open(), Simple::dense(one_head(), 1, 1, 2));
    case.fill(&case.operands.q.clone(), &[], 1.0);
    case.set_keys(&[0, 1], 1.0);
    case.set_values(&[0, 1], 1.0);
    let buffers = case.clone().into_case().upload(&gpu).unwrap();
    let operands = case.operands.map(|id| &buffers[*id]);
    let plan = Attention::new(&gpu, one_head()).unwrap().plan_owned(Batch::dense(1, 1, 2)).unwrap();
    for (scale, expected) in [(1.0, 1.0), (1e-9, 0.5)] {
        Attention::new(&gpu, one_head().with_scale(scale)).unwrap().run(&plan, &operands).unwrap();
        assert_eq!(numbers(&gpu.download(operands.out.buffer).unwrap()), [expected; 64]);
    }
}

/// The README's step. Queries of zero weigh the visible keys alike, and token `n` has the value `2 * n`.
fn a_prompt_is_appended_planned_and_run(on: On) {
    let (gpu, config) = (on.open(), Config::new(DType::F32, 1, 1, 8).with_page_size(16).with_causal(true));
    let cache = gpu.allocate_cache(&config, 8, PageOrder::TokenMajor).unwrap();
    let attention = Attention::new(&gpu, config).unwrap();
    let rows =
        |values: [f32; 3]| gpu.upload_tensor(DType::F32, [3, 1, 8], &values.map(|value| [value; 8]).concat());
    let indices = |shape: &[usize], values: &[i32]| gpu.upload_tensor(DType::I32, shape, values).unwrap();
    let (zeros, v) = (rows([0.0; 3]).unwrap(), rows([0.0, 2.0, 4.0]).unwrap());
    let (slots, out) =
        (indices(&[3], &[112, 113, 114]), gpu.allocate_tensor(DType::BF16, [3, 1, 8]).unwrap());

    let batch = Batch::paged(Queries::Uniform { len: 3 }, indices(&[1, 1], &[7]), indices(&[1], &[3]));
    let plan = attention.plan_owned(batch).unwrap();
    gpu.append(&cache.append(zeros.borrowed(), v.borrowed(), slots.borrowed()).unwrap()).unwrap();
    attention.run(&plan, &cache.operands(zeros.borrowed(), out.borrowed())).unwrap();
    assert_eq!(numbers(&gpu.download(&out.buffer).unwrap()), [[0.0; 8], [1.0; 8], [2.0; 8]].concat());
}

/// The keys are split, so runs need counters and partial results. There are more threads than a plan allocates
/// workspaces for, and each has values of its own.
fn threads_share_an_owned_plan(on: On) {
    let (gpu, case) =
        (on.open_with(|device| device.multiprocessors = 8), Simple::dense(one_head(), 1, 1, 3000));
    let attention = Attention::new(&gpu, case.config.clone()).unwrap();
    let plan = attention.plan_owned(case.batch.map(|_| unreachable!())).unwrap();
    let threads = (1..=11).map(f64::from).map(|value| {
        let (attention, plan, mut case) = (attention.clone(), plan.clone(), case.clone());
        std::thread::spawn(move || {
            case.set_values(&[], value);
            let buffers = case.clone().into_case().upload(attention.gpu()).unwrap();
            let operands = case.operands.map(|id| &buffers[*id]);
            (0..2).for_each(|_| attention.run(&plan, &operands).unwrap());
            let out = numbers(&attention.gpu().download(operands.out.buffer).unwrap());
            assert_eq!(out, vec![value; operands.out.len()]);
        })
    });
    Vec::from_iter(threads).into_iter().for_each(|thread| thread.join().unwrap());
}

/// These runs list their own items, and must leave the plan's as they are.
fn a_tree_in_a_window_leaves_an_owned_plan_alone(on: On) {
    let (gpu, case) = (on.open(), siblings(one_head().with_causal(true).with_window_left(3), 300));
    let attention = Attention::new(&gpu, case.config.clone()).unwrap();
    let plan = attention.plan_owned(case.batch.map(|_| unreachable!())).unwrap();
    let buffers = case.clone().into_case().upload(&gpu).unwrap();
    let with_tree = case.operands.map(|id| &buffers[*id]);
    let mut without = with_tree.clone();
    without.tree_mask = None;
    for operands in [&with_tree, &without] {
        attention.run(&plan, operands).unwrap();
        let out = gpu.download(operands.out.buffer).unwrap();
        gpu.attend(&case.config, &case.batch.map(|_| unreachable!()), operands).unwrap();
        assert!(out == gpu.download(operands.out.buffer).unwrap());
    }
}

#[test]
#[ignore = "needs Vulkan: cargo xtask test"]
fn wgpu_threads() {
    threads_share_an_owned_plan(On::Wgpu(Target::Portable));
}

on_every_target! {
    [gpus]
    own_scale = a_run_takes_its_own_attentions_scale;
    step = a_prompt_is_appended_planned_and_run;
    threads = threads_share_an_owned_plan;
    tree = a_tree_in_a_window_leaves_an_owned_plan_alone;
}
