//! Bad calls get a typed error that says what is wrong, and launch nothing that writes.

use crate::generate;
use crate::simple::{Simple, one_head};
use crate::support::described;
use attn_cases::{Buffers, Case, Operation};
use attn_kernels::Kernel;
use attn_launch::{
    Append, Attention, Batch, Cache, CacheLayout, Config, DType, Index, Keys, LseBase, Merge, MlaWrite, Norm,
    PageCopy, Pairing, Partial, Queries, Rope, Target, Tensor, TopK, Write,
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
        |case| case.config.query_type = DType::I32,
        |case| case.config.cache_type = DType::F32,
        |case| case.config.cache_type = DType::F16,
        |case| case.config.kv_heads = 0,
        |case| case.config.heads = 5,
        |case| case.config.head_size = 0,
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
        |case| case.batch.causal_offset = Some(i64::MIN.into()),
        |case| case.batch.key_offset = (-1).into(),
        |case| case.batch.key_offset = case.buffers.indices(&[0]).into(),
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
        |case| case.operands.k_scale = f32::INFINITY.into(),
        |case| case.operands.v_scale = case.buffers.output(DType::F32, &[4]).into(),
        |case| case.config.scale = 3e38,
        |case| case.config.cache_type = DType::Nvfp4,
        |case| case.config.cache_layout = CacheLayout::Shuffled,
        |case| {
            case.config = case.config.clone().with_values_in_keys(40).with_cache_layout(CacheLayout::Shuffled)
        },
        |case| case.operands.q_rope = Some(case.buffers.output(DType::BF16, &[4, 4, 32])),
        |case| case.operands.bias = Some(case.buffers.output(DType::Bool, &[1, 1, 1, 20])),
        |case| case.operands.tree_mask = Some(case.buffers.output(DType::I32, &[3, 1])),
        |case| case.operands.tree_mask = Some(case.buffers.output(DType::I64, &[4, 2]).with_strides([1, 4])),
        |case| case.operands.alibi_slopes = Some(case.buffers.output(DType::F32, &[2])),
        |case| case.operands.sinks = Some(case.buffers.output(DType::I32, &[4])),
        |case| case.operands.extras = vec![case.buffers.output(DType::F32, &[4])],
        |case| case.config.chunk = Some(0),
        |case| case.config.token_scales = true,
        |case| case.config.value_cache_type = Some(DType::F32),
        |case| case.config.value_cache_type = Some(DType::E4M3),
        |case| case.config.rope_cache_type = Some(DType::BF16),
        |case| case.config = case.config.clone().with_values_in_keys(32).with_rope_cache_type(DType::BF16),
        |case| case.config = case.config.clone().with_values_in_keys(32).with_rope_cache_type(DType::F16),
        |case| case.operands.k_rope = Some(case.operands.k.clone()),
        |case| case.operands.k_token_scales = Some(case.buffers.output(DType::F32, &[3, 16, 2])),
        |case| case.operands.k_scale = case.buffers.output(DType::F32, &[3, 2]).into(),
        |case| case.operands.distance_bias = Some(case.buffers.output(DType::F32, &[4, 8])),
        |case| case.batch.key_stride = 0,
        |case| case.batch.spans = Some(case.buffers.indices(&[0, 1])),
        |case| case.batch.query_lens = Some(case.buffers.indices(&[1])),
        |case| {
            case.batch.keys =
                Keys::Packed { indptr: case.buffers.indices(&[0, 1, 2]), tokens: 1 << 26, lens: None }
        },
        |case| case.batch.keys = Keys::Rows { capacity: 16, lens: case.buffers.indices(&[1, 2]), rows: None },
    ];
    insta::assert_snapshot!(damages.map(|damage| refusal("H100", &damaged(damage), None)).concat());
}

#[test]
fn mla_write() {
    let damages: [fn(&mut MlaWrite<usize>); _] = [
        |write| write.latent.dtype = DType::Nvfp4,
        |write| write.latent.shape[2] = 48,
        |write| write.rope.shape[0] = 1,
        |write| write.slots.shape = vec![],
        |write| write.cache.dtype = DType::Bool,
        |write| write.cache_layout = CacheLayout::Shuffled,
        |write| write.cache = Tensor::new(2, DType::Nvfp4, [1, 8, 1, 54]),
        |write| write.cache.shape[0] = 9,
        |write| write.cache.strides[1] = 0,
        |write| write.scale = f32::INFINITY.into(),
    ];
    let mut buffers = Buffers::default();
    let [latent, rope] = [64, 32].map(|size| buffers.output(DType::BF16, &[2, 1, size]));
    let cache = buffers.output(DType::BF16, &[1, 8, 1, 96]);
    let sound = MlaWrite::new(latent, rope, buffers.indices(&[0, 1]), cache);
    insta::assert_snapshot!(refusals(&buffers, &sound, &damages, Operation::WriteMla));
}

#[test]
fn write() {
    let damages: [fn(&mut Write<usize>); _] = [
        |write| write.q = None,
        |write| write.q.as_mut().unwrap()[0].shape[1] = 3,
        |write| write.q.as_mut().unwrap()[1].dtype = DType::F32,
        |write| write.q_norm = Some(Norm::new(None, 0.0)),
        |write| write.k_norm = Some(Norm::new(write.k.clone(), 1e-6)),
        |write| write.rope.as_mut().unwrap().table.shape[1] = 63,
        |write| write.slots = Tensor::new(0, DType::I32, [2]).into(),
        |write| write.slots = Batch::dense(1, 3, 4).into(),
        |write| write.slots = Batch::dense(1, 2, 5).into(),
        |write| write.cache.k_rope = write.cache.v.clone(),
        |write| write.cache.layout = CacheLayout::Shuffled,
        |write| write.cache.k_token_scales = Some(Tensor::new(0, DType::F32, [1, 4, 2])),
        |write| write.k_scale = Tensor::new(0, DType::F32, [2, 2]).into(),
        |write| (write.q, write.q_scale) = (None, 2.0.into()),
    ];
    let mut buffers = Buffers::default();
    let mut tensor = |shape: &[usize]| buffers.output(DType::BF16, shape);
    let (cache, tokens) = (Cache::new(tensor(&[1, 4, 2, 64]), tensor(&[1, 4, 2, 64])), tensor(&[2, 2, 64]));
    let mut out = tensor(&[4, 4, 64]);
    out.shape[0] = 2;
    let sound = Write::new(tokens.clone(), tokens, Batch::dense(1, 2, 4), cache)
        .with_queries(tensor(&[2, 4, 64]), out)
        .with_q_norm(Norm::new(None, 1e-6))
        .with_rope(Rope::new(tensor(&[8, 64]), Pairing::Halves));
    insta::assert_snapshot!(refusals(&buffers, &sound, &damages, Operation::Write));
}

fn refusals<T: Clone>(
    buffers: &Buffers,
    sound: &T,
    damages: &[fn(&mut T)],
    operation: fn(T) -> Operation,
) -> String {
    let message = |damage: &fn(&mut T)| {
        let mut call = sound.clone();
        damage(&mut call);
        refusal("H100", &Case { buffers: buffers.clone(), operation: operation(call) }, None)
    };
    damages.iter().map(message).collect()
}

#[test]
fn append_copy_and_merge() {
    let mut buffers = Buffers::default();
    let (rows, lse) = (buffers.output(DType::BF16, &[2, 2, 64]), buffers.output(DType::F32, &[2, 2]));
    let (cache, list) = (buffers.output(DType::E4M3, &[3, 4, 2, 64]), buffers.indices(&[0, 1]));

    let append = Append::new(rows.clone(), rows.clone(), list.clone(), cache.clone(), cache.clone());
    let damages: [fn(&mut Append<usize>); _] = [
        |write| write.v.dtype = DType::I32,
        |write| write.k.shape[2] = 0,
        |write| write.k_cache.dtype = DType::Nvfp4,
        |write| write.v_cache.shape[1] = 2,
        |write| write.k.strides = vec![1, 2, 4],
        |write| write.k_scale = 0.0.into(),
        |write| write.v_scale = write.slots.clone().into(),
    ];
    let mut text = refusals(&buffers, &append, &damages, Operation::Append);

    let damages: [fn(&mut PageCopy<usize>); _] = [
        |copy| copy.target.dtype = DType::E5M2,
        |copy| copy.target.shape[1] = 2,
        |copy| copy.to.shape[0] = 1,
        |copy| copy.source.strides = vec![512, 1, 4, 8],
    ];
    text += &refusals(
        &buffers,
        &PageCopy::new(cache.clone(), cache, list.clone(), list),
        &damages,
        Operation::CopyPages,
    );

    let damages: [fn(&mut Merge<usize>); _] = [
        |merge| merge.parts.clear(),
        |merge| merge.parts = vec![merge.parts[0].clone(); 17],
        |merge| merge.out.shape = vec![],
        |merge| merge.out.shape[2] = 0,
        |merge| merge.parts[0].out.shape[0] = 1,
        |merge| merge.parts[0].lse.dtype = DType::BF16,
        |merge| merge.lse = Some(merge.parts[0].lse.clone().with_strides([0, 1])),
    ];
    let merge = Merge::new([Partial::new(rows.clone(), lse)], rows, LseBase::E);
    insta::assert_snapshot!(text + &refusals(&buffers, &merge, &damages, Operation::Merge));
}

#[test]
fn hardware_and_misuse() {
    let wide = Simple::dense(Config::new(DType::F32, 1, 1, 576).with_value_size(512), 1, 1, 1).into_case();
    let mut text = refusal("integrated", &wide, None);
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
    for seed in 0..8 * 14 {
        let generators = [
            generate::mla_write,
            generate::append,
            generate::page_copy,
            generate::merge,
            generate::write,
            generate::grouped_write,
            generate::key_write,
            |seed| generate::top_k(6 * seed + 2),
            |seed| generate::index(seed, true),
            |seed| generate::with_lists(generate::attention(seed), seed),
            |seed| generate::attention_from_groups(seed, false),
        ];
        let mut case = generators
            .get(seed as usize % 14)
            .map_or_else(|| generate::attention(seed), |other| other(seed / 14));
        let (sound, sizes) =
            (case.operation.clone(), case.buffers.0.iter().map(Vec::len).collect::<Vec<_>>());
        for _ in 0..200 {
            case.operation = sound.clone();
            let mut tensors = match &mut case.operation {
                Operation::WriteMla(write) => {
                    vec![&mut write.latent, &mut write.rope, &mut write.slots, &mut write.cache]
                }
                Operation::Append(write) => {
                    vec![&mut write.k, &mut write.v, &mut write.slots, &mut write.k_cache, &mut write.v_cache]
                }
                Operation::Write(Write { k, v, cache, q, k_norm, rope, .. }) => {
                    let optional =
                        [&mut cache.v, &mut cache.k_rope, &mut cache.k_token_scales].into_iter().flatten();
                    let weight = k_norm.iter_mut().flat_map(|norm| &mut norm.weight);
                    let turning =
                        rope.iter_mut().flat_map(|rope| rope.positions.iter_mut().chain([&mut rope.table]));
                    [k, v, &mut cache.k]
                        .into_iter()
                        .chain(optional)
                        .chain(q.iter_mut().flatten())
                        .chain(weight)
                        .chain(turning)
                        .collect()
                }
                Operation::CopyPages(copy) => {
                    vec![&mut copy.source, &mut copy.target, &mut copy.from, &mut copy.to]
                }
                Operation::Index(Index { q, weights, k, k_scales, scores, lists, list_lens, .. }) => {
                    [q, weights, k, k_scales]
                        .into_iter()
                        .chain([scores, lists, list_lens].into_iter().flatten())
                        .collect()
                }
                Operation::TopK(TopK { scores, lens, lists, list_lens, .. }) => {
                    [scores, lists].into_iter().chain(lens).chain(list_lens).collect()
                }
                Operation::Merge(merge) => {
                    let parts = merge.parts.iter_mut().flat_map(|part| [&mut part.out, &mut part.lse]);
                    parts.chain([&mut merge.out]).chain(&mut merge.lse).collect()
                }
                Operation::Attend { operands: o, batch, .. } => {
                    let ids = match &mut batch.keys {
                        Keys::Table { table: ids, .. } | Keys::Csr { indices: ids, .. } => Some(ids),
                        _ => None,
                    };
                    let optional = [
                        &mut o.v,
                        &mut o.lse,
                        &mut o.mask,
                        &mut o.relative_bias,
                        &mut o.q_rope,
                        &mut o.bias,
                        &mut o.tree_mask,
                        &mut o.sinks,
                        &mut o.k_rope,
                        &mut o.key_lists,
                        &mut o.key_list_lens,
                        &mut o.k_token_scales,
                        &mut o.distance_bias,
                        &mut o.alibi_slopes,
                        &mut batch.spans,
                        &mut batch.first_slots,
                        &mut batch.query_lens,
                    ]
                    .into_iter()
                    .flatten();
                    [&mut o.q, &mut o.k, &mut o.out].into_iter().chain(ids).chain(optional).collect()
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
            // A view that repeats elements can be sound and yet take for ever.
            if rng.u8(..20) == 0 && case.operation.outputs()[0].len() < 1 << 14 && seed % 8 < 5 {
                refused += usize::from(case.run_on_cpu(&attn_cpu::Cpu::new()).is_err());
            }
            gpus.iter().for_each(|gpu| refused += usize::from(case.operation.launch(gpu, &sizes).is_err()));
        }
    }
    assert!(refused > 1000);
}
