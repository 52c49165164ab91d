//! The one definition of every named workload. `attn workloads` prints it for the scripts.

use super::step::{heads, mla};
use super::{CHOSEN_KEYS, Extra, Group, Job, Step, Workload};
use attn_spec::{CacheLayout, Config, DType, Error, Result};
use std::collections::BTreeSet;

/// For batches that are named by their size: 4 GiB of cache, and 1 GiB of queries.
const MOST_SIZED_PAGES: usize = 1 << 16;
const MOST_SIZED_QUERIES: usize = 1 << 17;

type Named = Vec<(&'static str, Step)>;

fn usual() -> Config {
    heads(32, 8, 128)
}

fn all_in(dtype: DType, mut config: Config) -> Config {
    (config.query_type, config.cache_type) = (dtype, dtype);
    config.with_fp8_products(dtype.is_fp8())
}

fn fp8_cache(config: Config) -> Config {
    config.with_cache_type(DType::E4M3)
}

fn prompts(config: Config) -> Step {
    Step::dense(config, 4, 4096)
}

fn chunks(config: Config) -> Step {
    Step::paged(config, vec![(512, 8192); 8])
}

fn decodes(config: Config) -> Step {
    Step::paged(config, vec![(1, 4096); 64])
}

/// One request, and then decodes of so many keys.
fn mixed(config: Config, first: (usize, usize), decodes: impl IntoIterator<Item = usize>) -> Step {
    Step::paged(config, [first].into_iter().chain(decodes.into_iter().map(|keys| (1, keys))).collect())
}

/// Lengths that cover a range evenly, in no order.
fn spread(count: usize, least: usize, most: usize) -> impl Iterator<Item = usize> {
    (0..count).map(move |i| least + (most - least) * (i * 37 % count) / (count - 1))
}

fn main() -> Named {
    vec![
        ("P1", prompts(usual())),
        ("P2", prompts(usual().with_causal(false))),
        ("P3", Step::dense(usual(), 1, 16384)),
        ("P4", prompts(heads(32, 8, 64))),
        ("P5", prompts(heads(16, 8, 256))),
        ("P6", Step::paged(usual().with_page_size(1), (1..=16).map(|i| (128 * i, 128 * i)).collect())),
        ("P7", chunks(usual())),
        ("D1", decodes(usual())),
        ("D2", Step::paged(usual(), vec![(1, 32768)])),
        ("D3", Step::paged(usual(), vec![(1, 1024); 8])),
        ("D4", decodes(usual().with_page_size(1))),
        ("D5", mixed(usual(), (1, 65536), [512; 31])),
        ("D6", decodes(fp8_cache(usual()))),
        ("D7", Step::paged(usual(), vec![(4, 4096); 64])),
        ("R1", decodes(usual().with_page_size(64)).with(Extra::RelativeBias(512))),
        ("M1", decodes(mla(16))),
        ("M2", decodes(mla(128))),
        ("X1", mixed(usual(), (2048, 2048), [4096; 63])),
    ]
}

fn options() -> Named {
    let shuffled = mla(16).with_cache_layout(CacheLayout::Shuffled);
    let mut options = vec![
        ("L1", Step::paged(usual(), vec![(1, 100_000)])),
        ("L2", Step::paged(usual(), vec![(1, 1_000_000)])),
        ("S1", Step::paged(usual(), vec![(1, 4096); 8])),
        ("S2", Step::paged(usual().with_window_left(4095), vec![(1, 131_072); 8])),
        ("M3", decodes(fp8_cache(mla(16)))),
        ("M4", decodes(fp8_cache(shuffled.clone()))),
        ("M5", decodes(shuffled.with_cache_type(DType::Nvfp4).with_page_size(128))),
    ];
    for (name, mut step) in main() {
        step.config.batch_invariant = true;
        let own = ["I-P1", "I-D1", "I-D2", "I-D5", "I-X1"].into_iter().find(|own| own.ends_with(name));
        options.extend(own.map(|own| (own, step)));
    }
    options
}

fn models() -> Named {
    let prefills = |config| Step::paged(config, vec![(3001, 3001), (1777, 5003), (4099, 4099), (613, 613)]);
    let uneven =
        |config, count| Step::paged(config, (0..count).map(|i| (1, 1013 + 997 * i % 5003)).collect());
    let windowed = || heads(64, 8, 64).with_window_left(127);
    vec![
        ("G1-prefill", prefills(heads(32, 32, 128))),
        ("G1-decode", uneven(heads(32, 32, 128), 19)),
        ("G7-prefill", prefills(heads(28, 4, 128))),
        ("G7-decode", uneven(heads(28, 4, 128), 53)),
        ("G8-prefill", prefills(heads(64, 8, 128))),
        ("G8-decode", uneven(heads(64, 8, 128), 53)),
        ("K1-prefill", prefills(windowed()).with(Extra::Sinks)),
        ("K1-decode", uneven(windowed(), 53).with(Extra::Sinks)),
        ("H1-prefill", prefills(heads(16, 16, 192).with_value_size(128))),
    ]
}

fn edges() -> Named {
    let encoder = |size| heads(16, 16, size).with_causal(false);
    let images = |size, lens: [usize; 6]| Step::paged(encoder(size), lens.map(|len| (len, len)).into());
    vec![
        ("E-fp8-P1", prompts(all_in(DType::E4M3, usual()))),
        ("E-fp8-P5", prompts(all_in(DType::E4M3, heads(16, 8, 256)))),
        ("E-cache-P7", chunks(fp8_cache(usual()))),
        ("E-cache-X1", mixed(fp8_cache(usual()), (2048, 2048), [4096; 63])),
        ("E-f32", prompts(all_in(DType::F32, usual()))),
        ("E-cap", Step::paged(heads(16, 8, 256).with_soft_cap(50.0), vec![(4096, 4096); 4])),
        ("E-alibi", prompts(usual()).with(Extra::Alibi)),
        ("E-bias", Step::dense(encoder(64), 4, 2048).with(Extra::Bias)),
        ("E-documents", Step::dense(usual(), 1, 8192).with(Extra::Documents(1024))),
        ("E-prefix", Step { shared_pages: 512, ..Step::paged(usual(), vec![(1, 8192 + 256); 128]) }),
        ("E-mla-long", Step::paged(mla(16), vec![(1, 32768)])),
        ("E-mla-32", Step::paged(mla(32), vec![(1, 3072); 96])),
        ("E-chunk", Step::paged(heads(8, 4, 256), vec![(256, 8192)])),
        ("E-scattered", Step::paged(fp8_cache(mla(64)).with_page_size(1), vec![(1, 2048); 8])),
        ("E-mixed-512", mixed(usual(), (512, 16384), [1024; 255])),
        ("E-mixed-192", mixed(usual(), (192, 32768), spread(127, 256, 2048))),
        ("E-one-head", Step::paged(heads(8, 1, 128), spread(128, 500, 8000).map(|keys| (1, keys)).collect())),
        ("E-short", Step::dense(usual(), 64, 256)),
        ("E-80", images(80, [1024, 4900, 2304, 1600, 3136, 3844])),
        ("E-72", images(72, [4624, 1296, 4096, 2916, 5000, 2500])),
    ]
}

/// Dense f16, which llama.cpp's Vulkan attention is fastest on.
fn vulkan() -> Named {
    let config = Config::new(DType::F16, 32, 8, 128).with_causal(true);
    let dense = |requests, lens| Step { lens: vec![lens; requests], ..prompts(config.clone()) };
    vec![
        ("V-P1", dense(4, (4096, 4096))),
        ("V-chunk", dense(1, (512, 8192))),
        ("V-D1", dense(64, (1, 4096))),
        ("V-D2", dense(1, (1, 32768))),
    ]
}

fn forms() -> Vec<Workload> {
    let packed = |config| Step { packed: true, ..prompts(config) };
    let apart = |config: Config| config.clone().with_rope_cache_type(config.cache_type);
    let scaled = || fp8_cache(usual()).with_token_scales(true);
    let steps = vec![
        ("F-packed-P1", packed(usual())),
        ("F-packed-P2", packed(usual().with_causal(false))),
        ("F-packed-P4", packed(heads(32, 8, 64))),
        ("F-packed-P5", packed(heads(16, 8, 256))),
        ("F-apart-M1", decodes(apart(mla(16)))),
        ("F-apart-M2", decodes(apart(mla(128)))),
        ("F-scales-D6", decodes(scaled())),
        ("F-scales-P7", chunks(scaled())),
        ("F-chunks", Step::dense(usual().with_chunk(8192), 1, 32768)),
        ("F-four", Step::dense(usual(), 4, 8192)),
    ];
    let writes = [
        ("F-fused", 16384, true),
        ("F-append", 16384, false),
        ("F-fused-64", 64, true),
        ("F-append-64", 64, false),
    ]
    .map(|(name, tokens, is_fused)| Workload {
        name: name.into(),
        group: Group::Forms,
        job: Job::Append { tokens, is_fused },
    });
    [grouped(Group::Forms, steps), writes.into()].concat()
}

fn sparse() -> Vec<Workload> {
    let by_position = |heads| mla(heads).with_key_lists(CHOSEN_KEYS);
    let by_slot = |heads| by_position(heads).with_causal(false);
    let prefill = |config| Step::paged(config, vec![(2048, 8192)]);
    let decode = |config, tokens| {
        Step::paged(fp8_cache(config).with_cache_layout(CacheLayout::Grouped), vec![(1, 8192); tokens])
    };
    let long = |config: Config| Step::dense(config.with_causal(false), 1, 32768);
    let steps = vec![
        ("A-prefill-64", prefill(by_slot(64))),
        ("A-prefill-128", prefill(by_slot(128))),
        ("A-positions", prefill(by_position(128))),
        ("A-decode-8-64", decode(by_slot(64), 8)),
        ("A-decode-8-128", decode(by_slot(128), 8)),
        ("A-decode-128-64", decode(by_slot(64), 128)),
        ("A-decode-128-128", decode(by_slot(128), 128)),
        ("A-blocks", long(usual().with_block_lists(32, 128, 128))),
        ("A-dense", long(usual())),
    ];
    let choices = [
        ("A-index-decode", Job::Index { requests: 64, queries: 1, keys: 32768 }),
        ("A-index-prefill", Job::Index { requests: 1, queries: 4096, keys: 32768 }),
        ("A-top-64", Job::TopK { rows: 64, columns: 32768 }),
        ("A-top-4096", Job::TopK { rows: 4096, columns: 32768 }),
    ]
    .map(|(name, job)| Workload { name: name.into(), group: Group::Sparse, job });
    [grouped(Group::Sparse, steps), choices.into()].concat()
}

fn writes() -> [Workload; 5] {
    [
        ("W1-bf16", DType::BF16, CacheLayout::Plain),
        ("W1-fp8", DType::E4M3, CacheLayout::Plain),
        ("W1-bf16-shuffled", DType::BF16, CacheLayout::Shuffled),
        ("W1-fp8-shuffled", DType::E4M3, CacheLayout::Shuffled),
        ("W1-nvfp4", DType::Nvfp4, CacheLayout::Shuffled),
    ]
    .map(|(name, dtype, layout)| Workload {
        name: name.into(),
        group: Group::Options,
        job: Job::Write(dtype, layout),
    })
}

fn grouped(group: Group, steps: Named) -> Vec<Workload> {
    steps
        .into_iter()
        .map(|(name, step)| Workload { name: name.into(), group, job: Job::Attend(step) })
        .collect()
}

impl Workload {
    /// Every named workload for a GPU.
    pub fn all() -> Vec<Self> {
        [
            grouped(Group::Main, main()),
            writes().into(),
            grouped(Group::Options, options()),
            grouped(Group::Models, models()),
            grouped(Group::Edges, edges()),
            forms(),
            sparse(),
            grouped(Group::Vulkan, vulkan()),
        ]
        .concat()
    }

    /// The model of D1 on the batch that a name such as `8x512x4000` gives: requests, and each one's queries and keys.
    fn sized(name: &str) -> Result<Self> {
        let sizes: Option<Vec<usize>> = name.split('x').map(|size| size.parse().ok()).collect();
        match sizes.as_deref() {
            Some(&[requests @ (1..), queries @ (1..), keys])
                if queries <= keys
                    && requests.saturating_mul(keys.div_ceil(16)) <= MOST_SIZED_PAGES
                    && requests * queries <= MOST_SIZED_QUERIES =>
            {
                let job = Job::Attend(Step::paged(usual(), vec![(queries, keys); requests]));
                Ok(Self { name: name.into(), group: Group::Custom, job })
            }
            _ => Err(Error::invalid(
                "workload",
                format_args!("{name:?}"),
                format_args!(
                    "requests x queries x keys, such as 8x512x4000: each at least 1, no more queries than keys, \
                     and in all at most {MOST_SIZED_QUERIES} queries and {MOST_SIZED_PAGES} pages of 16 keys"
                ),
            )),
        }
    }

    /// The workloads that suit a CPU.
    pub fn for_cpu() -> Vec<Self> {
        let steps = vec![
            ("C1", Step::paged(usual(), vec![(1, 4096); 16])),
            ("C2", Step::paged(usual(), vec![(1, 32768)])),
            ("C3", Step::paged(mla(16).with_causal(false), vec![(1, 4096); 16])),
            ("C4", Step::dense(usual(), 1, 2048)),
            ("C5", Step::paged(usual().with_cache_type(DType::E4M3), vec![(1, 4096); 16])),
            ("C6", Step::paged(usual().with_batch_invariant(true), vec![(1, 4096); 16])),
            (
                "C7",
                Step::paged(all_in(DType::F32, usual()).with_cache_type(DType::BF16), vec![(1, 4096); 16]),
            ),
        ];
        grouped(Group::Cpu, steps)
    }

    /// Those that are named, of any device or size.
    pub fn named(names: &[String]) -> Result<Vec<Self>> {
        let sizes = BTreeSet::from_iter(names.iter().filter(|name| name.starts_with(char::is_numeric)));
        let sized = sizes.into_iter().map(|name| Self::sized(name)).collect::<Result<_>>()?;
        let drawn = BTreeSet::from_iter(names).into_iter().filter_map(|name| Self::drawn_as(name)).collect();
        Self::select([Self::all(), Self::for_cpu(), sized, drawn].concat(), names)
    }

    /// Those of `all` that are named, or whose names start with a name and a `-`. No names means all.
    pub fn select(all: Vec<Self>, names: &[String]) -> Result<Vec<Self>> {
        let mut selected = Vec::new();
        for name in names {
            let is_named = |workload: &&Self| {
                [&workload.name[..], workload.name.split('-').next().unwrap_or_default()]
                    .iter()
                    .any(|own| own.eq_ignore_ascii_case(name))
            };
            if !all.iter().any(|workload| is_named(&workload)) {
                let known: Vec<_> = all.iter().map(|workload| &workload.name[..]).collect();
                return Err(Error::invalid(
                    "workload",
                    format_args!("{name:?}"),
                    format_args!("one of {}", known.join(", ")),
                ));
            }
            selected.extend(all.iter().filter(is_named).cloned());
        }
        Ok(if names.is_empty() { all } else { selected })
    }
}
