//! The one definition of every named workload. `attn workloads` prints it for the scripts.

use super::{Group, Job, LATENT, ROPE, Workload};
use attn_spec::{CacheLayout, Config, DType, Error, Result};
use std::collections::BTreeSet;

/// For batches that are named by their size: 4 GiB of cache, and 1 GiB of queries.
const MOST_SIZED_PAGES: usize = 1 << 16;
const MOST_SIZED_QUERIES: usize = 1 << 17;

impl Workload {
    /// Every workload for a GPU.
    pub fn all() -> Vec<Self> {
        use CacheLayout as Layout;
        let model = |heads, size| Config::new(DType::BF16, heads, 8, size).with_causal(true);
        let pages = |size| model(32, 128).with_page_size(size);
        let mla = |heads| {
            Config::new(DType::BF16, heads, 1, LATENT + ROPE)
                .with_values_in_keys(LATENT)
                .with_page_size(64)
                .with_causal(true)
        };
        let dense = |config, requests, len| Job::Attend {
            config,
            lens: vec![(len, len); requests],
            paged: false,
            bias: None,
            sinks: false,
        };
        let paged = |config, lens| Job::Attend { config, lens, paged: true, bias: None, sinks: false };
        let decodes = || vec![(1, 4096); 64];
        let pages_of = |heads, kv_heads, size| {
            Config::new(DType::BF16, heads, kv_heads, size).with_causal(true).with_page_size(16)
        };
        let sunk = |lens| Job::Attend {
            config: pages_of(64, 8, 64).with_window_left(127),
            lens,
            paged: true,
            bias: None,
            sinks: true,
        };
        let prefills = || vec![(3001, 3001), (1777, 5003), (4099, 4099), (613, 613)];
        let uneven = || (0..53).map(|i| (1, 1013 + 997 * i % 5003)).collect::<Vec<_>>();
        let main = vec![
            ("P1", dense(model(32, 128), 4, 4096)),
            ("P2", dense(model(32, 128).with_causal(false), 4, 4096)),
            ("P3", dense(model(32, 128), 1, 16384)),
            ("P4", dense(model(32, 64), 4, 4096)),
            ("P5", dense(model(16, 256), 4, 4096)),
            ("P6", paged(pages(1), (1..=16).map(|i| (128 * i, 128 * i)).collect())),
            ("P7", paged(pages(16), vec![(512, 8192); 8])),
            ("D1", paged(pages(16), decodes())),
            ("D2", paged(pages(16), vec![(1, 32768)])),
            ("D3", paged(pages(16), vec![(1, 1024); 8])),
            ("D4", paged(pages(1), decodes())),
            ("D5", paged(pages(16), [vec![(1, 65536)], vec![(1, 512); 31]].concat())),
            ("D6", paged(pages(16).with_cache_type(DType::E4M3), decodes())),
            ("D7", paged(pages(16), vec![(4, 4096); 64])),
            (
                "R1",
                Job::Attend {
                    config: pages(64),
                    lens: decodes(),
                    paged: true,
                    bias: Some(512),
                    sinks: false,
                },
            ),
            ("M1", paged(mla(16), decodes())),
            ("M2", paged(mla(128), decodes())),
            ("X1", paged(pages(16), [vec![(2048, 2048)], vec![(1, 4096); 63]].concat())),
        ];
        let options = vec![
            ("W1-bf16", Job::Write(DType::BF16, Layout::Plain)),
            ("W1-fp8", Job::Write(DType::E4M3, Layout::Plain)),
            ("W1-bf16-shuffled", Job::Write(DType::BF16, Layout::Shuffled)),
            ("W1-fp8-shuffled", Job::Write(DType::E4M3, Layout::Shuffled)),
            ("W1-nvfp4", Job::Write(DType::Nvfp4, Layout::Shuffled)),
            ("L1", paged(pages(16), vec![(1, 100_000)])),
            ("L2", paged(pages(16), vec![(1, 1_000_000)])),
            ("S1", paged(pages(16), vec![(1, 4096); 8])),
            ("S2", paged(pages(16).with_window_left(4095), vec![(1, 131_072); 8])),
            ("M3", paged(mla(16).with_cache_type(DType::E4M3), decodes())),
            (
                "M4",
                paged(mla(16).with_cache_type(DType::E4M3).with_cache_layout(Layout::Shuffled), decodes()),
            ),
            (
                "M5",
                paged(
                    mla(16)
                        .with_cache_type(DType::Nvfp4)
                        .with_cache_layout(Layout::Shuffled)
                        .with_page_size(128),
                    decodes(),
                ),
            ),
        ];
        let models = vec![
            ("G1-prefill", paged(pages_of(32, 32, 128), prefills())),
            ("G1-decode", paged(pages_of(32, 32, 128), uneven()[..19].into())),
            ("G7-prefill", paged(pages_of(28, 4, 128), prefills())),
            ("G7-decode", paged(pages_of(28, 4, 128), uneven())),
            ("G8-prefill", paged(pages_of(64, 8, 128), prefills())),
            ("G8-decode", paged(pages_of(64, 8, 128), uneven())),
            ("K1-prefill", sunk(prefills())),
            ("K1-decode", sunk(uneven())),
            ("H1-prefill", paged(pages_of(16, 16, 192).with_value_size(128), prefills())),
        ];
        let mut all = Vec::new();
        for (group, jobs) in [(Group::Main, main), (Group::Options, options), (Group::Models, models)] {
            all.extend(jobs.into_iter().map(|(name, job)| Self { name: name.into(), group, job }));
        }
        let has_invariant_form = |like: &&Self| ["P1", "D1", "D2", "D5", "X1"].contains(&&*like.name);
        let invariant = Vec::from_iter(all.iter().filter(has_invariant_form).map(Self::batch_invariant));
        [all, invariant].concat()
    }

    fn batch_invariant(&self) -> Self {
        let mut job = self.job.clone();
        if let Job::Attend { config, .. } = &mut job {
            config.batch_invariant = true;
        }
        Self { name: format!("I-{}", self.name), group: Group::Options, job }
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
                let config = Config::new(DType::BF16, 32, 8, 128).with_causal(true).with_page_size(16);
                let lens = vec![(queries, keys); requests];
                let job = Job::Attend { config, lens, paged: true, bias: None, sinks: false };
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
        let model = Config::new(DType::BF16, 32, 8, 128).with_causal(true).with_page_size(16);
        let mla =
            Config::new(DType::BF16, 16, 1, LATENT + ROPE).with_values_in_keys(LATENT).with_page_size(64);
        let workload = |name: &str, config: &Config, lens, paged| Self {
            name: name.into(),
            group: Group::Cpu,
            job: Job::Attend { config: config.clone(), lens, paged, bias: None, sinks: false },
        };
        vec![
            workload("C1", &model, vec![(1, 4096); 16], true),
            workload("C2", &model, vec![(1, 32768)], true),
            workload("C3", &mla, vec![(1, 4096); 16], true),
            workload("C4", &model, vec![(2048, 2048)], false),
        ]
    }

    /// Those that are named, of any device or size.
    pub fn named(names: &[String]) -> Result<Vec<Self>> {
        let sizes = BTreeSet::from_iter(names.iter().filter(|name| name.starts_with(char::is_numeric)));
        let sized = sizes.into_iter().map(|name| Self::sized(name)).collect::<Result<_>>()?;
        Self::select([Self::all(), Self::for_cpu(), sized].concat(), names)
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
