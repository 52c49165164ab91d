//! Bad calls get a typed error that says what is wrong, and launch nothing that writes.

use crate::generate;
use crate::simple::{Simple, one_head};
use crate::support::described;
use attn_cases::{Case, Operation};
use attn_kernels::Kernel;
use attn_launch::{
    Attention, CacheFormat, CacheLayout, Config, DType, Keys, MlaWrite, Queries, Target, Tensor,
};

fn refusal(device: &str, case: &Case, buffer_bytes: Option<usize>) -> String {
    let gpu = described(device);
    let sizes: Vec<_> = case.buffers.0.iter().map(|buffer| buffer_bytes.unwrap_or(buffer.len())).collect();
    let error = case.operation.launch(&gpu, &sizes).unwrap_err();
    assert!(
        gpu.executor().take_launches().iter().all(|launch| matches!(launch.0, Kernel::Plan(_))),
        "{error}"
    );
    format!("{error}\n")
}

fn sound() -> Simple {
    Simple::paged(Config::new(DType::BF16, 4, 2, 64).with_page_size(16), 3, 2, &[&[0, 1], &[2, -1]], &[20, 5])
}

fn table(case: &mut Simple) -> &mut Tensor<usize> {
    let Keys::Table { table, .. } = &mut case.batch.keys else { unreachable!() };
    table
}

fn damaged(damage: fn(&mut Simple)) -> Case {
    let mut case = sound();
    damage(&mut case);
    case.into_case()
}

#[test]
fn attention() {
    let damages: [fn(&mut Simple); _] = [
        |case| case.config.query_type = DType::F32,
        |case| case.config.cache_type = DType::F16,
        |case| case.config.kv_heads = 0,
        |case| case.config.heads = 5,
        |case| case.config.head_size = 60,
        |case| case.config.value_size = 520,
        |case| case.config = case.config.clone().with_values_in_keys(72),
        |case| case.config.values_in_keys = true,
        |case| case.config.page_size = 0,
        |case| case.config.page_size = 8,
        |case| case.config.scale = f32::NAN,
        |case| case.config.soft_cap = Some(-1.0),
        |case| case.batch.requests = 3,
        |case| case.batch.requests = usize::MAX,
        |case| case.batch.queries = Queries::Uniform { len: usize::MAX },
        |case| case.batch.causal_offset = Some(i64::MIN),
        |case| table(case).dtype = DType::F32,
        |case| table(case).strides = vec![1, 2],
        |case| case.operands.v = None,
        |case| case.operands.q.dtype = DType::F16,
        |case| case.operands.q.shape[0] = 3,
        |case| case.operands.q.strides = vec![],
        |case| case.operands.q.strides[0] = usize::MAX,
        |case| case.operands.q.strides[1] = 4,
        |case| case.operands.q.strides = vec![1, 4, 2],
        |case| case.operands.q = case.operands.q.clone().with_strides([64, 0, 1]).with_offset(4),
        |case| case.operands.k.shape[0] = 4,
        |case| case.operands.out.dtype = DType::E4M3,
        |case| case.operands.out.strides[1] = 32,
        |case| case.operands.lse = Some(case.operands.out.clone()),
        |case| case.operands.mask = Some(case.buffers.output(DType::Bool, &[2, 3, 2, 20])),
        |case| case.operands.relative_bias = Some(case.buffers.output(DType::F32, &[4, 8])),
        |case| case.operands.k_scale = f32::INFINITY,
    ];
    insta::assert_snapshot!(damages.map(|damage| refusal("H100", &damaged(damage), None)).concat());
}

#[test]
fn mla_write() {
    let damages: [fn(&mut MlaWrite<usize>); _] = [
        |write| write.latent.dtype = DType::F32,
        |write| write.latent.shape[2] = 48,
        |write| write.rope.shape[0] = 1,
        |write| write.slots.shape = vec![],
        |write| write.format = CacheFormat::E4M3,
        |write| write.layout = CacheLayout::Shuffled,
        |write| (write.format, write.cache.dtype) = (CacheFormat::Nvfp4, DType::U8),
        |write| {
            (write.layout, write.cache) = (CacheLayout::Shuffled, Tensor::new(2, DType::BF16, [1, 1, 8, 96]))
        },
        |write| write.cache.shape[0] = 9,
        |write| write.cache.strides[0] = 0,
        |write| write.scale = f32::INFINITY,
    ];
    let messages = damages.map(|damage| {
        let mut buffers = attn_cases::Buffers::default();
        let [latent, rope, cache] =
            [[2, 1, 64], [2, 1, 32], [8, 1, 96]].map(|shape| buffers.output(DType::BF16, &shape));
        let mut write = MlaWrite::new(latent, rope, buffers.indices(&[0, 1]), cache, CacheFormat::BF16);
        damage(&mut write);
        refusal("H100", &Case { buffers, operation: Operation::WriteMla(write) }, None)
    });
    insta::assert_snapshot!(messages.concat());
}

#[test]
fn hardware_and_misuse() {
    let mla = Simple::dense(Config::new(DType::BF16, 1, 1, 576).with_values_in_keys(512), 1, 1, 1);
    let mut text = refusal("integrated", &mla.into_case(), None);
    text +=
        &refusal("integrated", &damaged(|case| case.operands.k.strides[0] = (1 << 35) - 8), Some(usize::MAX));

    let (gpu, case) = (described("A100"), sound());
    let (attention, batch) = (Attention::new(&gpu, case.config).unwrap(), case.batch.map(|_| &usize::MAX));
    let mut workspace = usize::MAX;
    let plan = attention.plan(&batch, &mut workspace).unwrap();
    let errors = [
        described("A100").with_target(Target::Hopper).err(),
        attention.plan(&batch, &mut 100).err(),
        Attention::new(&gpu, one_head()).unwrap().run(&plan, &case.operands.map(|_| &usize::MAX)).err(),
    ];
    insta::assert_snapshot!(text + &errors.map(|error| format!("{}\n", error.unwrap())).concat());
}

/// Whatever number stands in a shape, stride or offset, the answer is a launch or an error.
#[test]
fn extreme_views_never_panic() {
    let (gpus, mut rng) = (["H100", "integrated"].map(described), fastrand::Rng::with_seed(0));
    let mut refused = 0;
    for seed in 0..40 {
        let mut case = if seed % 4 == 0 { generate::mla_write(seed) } else { generate::attention(seed) };
        let (sound, sizes) =
            (case.operation.clone(), case.buffers.0.iter().map(Vec::len).collect::<Vec<_>>());
        for _ in 0..200 {
            case.operation = sound.clone();
            let mut tensors = match &mut case.operation {
                Operation::WriteMla(write) => {
                    vec![&mut write.latent, &mut write.rope, &mut write.slots, &mut write.cache]
                }
                Operation::Attend { operands: o, batch, .. } => {
                    let (Keys::Table { table: ids, .. } | Keys::Csr { indices: ids, .. }) = &mut batch.keys
                    else {
                        break;
                    };
                    let optional =
                        [&mut o.v, &mut o.lse, &mut o.mask, &mut o.relative_bias].into_iter().flatten();
                    [&mut o.q, &mut o.k, &mut o.out, ids].into_iter().chain(optional).collect()
                }
            };
            let tensor = tensors.swap_remove(rng.usize(..tensors.len()));
            for _ in 0..rng.usize(1..=3) {
                let mut numbers: Vec<_> =
                    tensor.shape.iter_mut().chain(&mut tensor.strides).chain([&mut tensor.offset]).collect();
                *numbers.swap_remove(rng.usize(..numbers.len())) =
                    [0, 0, 1, 1 << 31, 1 << 32, usize::MAX][rng.usize(..6)];
            }
            refused += usize::from(case.check().is_err());
            gpus.iter().for_each(|gpu| refused += usize::from(case.operation.launch(gpu, &sizes).is_err()));
        }
    }
    assert!(refused > 1000);
}
