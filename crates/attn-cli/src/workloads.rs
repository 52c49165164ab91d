//! `attn workloads`.

use crate::Outcome;
use crate::draws::Draws;
use anyhow::Result;
use attn_cases::method::{LEAST_LAUNCHES, Pace};
use attn_cases::{Extra, Job, Step, Workload};
use serde_json::{Value, json};
use std::io::{Write, stdout};

#[derive(clap::Args)]
pub struct Args {
    /// Names, as `attn bench` takes them [default: all].
    #[arg(value_delimiter = ',', value_name = "NAME")]
    names: Vec<String>,
    #[command(flatten)]
    draws: Draws,
}

fn describe(workload: &Workload) -> Value {
    let (operation, details) = match &workload.job {
        Job::Attend(Step { config, lens, paged, packed, shared_pages, extra }) => {
            let (q_lens, kv_lens): (Vec<_>, Vec<_>) = lens.iter().copied().unzip();
            let details = json!({
                "q_lens": q_lens,
                "kv_lens": kv_lens,
                "heads": config.heads,
                "kv_heads": config.kv_heads,
                "head_size": config.head_size,
                "value_size": config.value_size,
                "values_in_keys": config.values_in_keys,
                "query_type": config.query_type,
                "cache_type": config.cache_type,
                "cache_layout": config.cache_layout,
                "page_size": paged.then_some(config.page_size),
                "causal": config.causal,
                "window_left": config.window_left,
                "packed": packed,
                "chunk": config.chunk,
                "rope_cache_type": config.rope_cache_type,
                "token_scales": config.token_scales,
                "shared_pages": shared_pages,
                "soft_cap": config.soft_cap,
                "relative_bias": if let Some(Extra::RelativeBias(extent)) = extra { Some(extent) } else { None },
                "sinks": *extra == Some(Extra::Sinks),
                "alibi": *extra == Some(Extra::Alibi),
                "bias": *extra == Some(Extra::Bias),
                "documents": if let Some(Extra::Documents(len)) = extra { Some(len) } else { None },
                "fp8_products": config.fp8_products,
                "batch_invariant": config.batch_invariant,
                "sparsity": config.sparsity.map(|own| json!({ "entries": own.entries, "queries": own.queries, "keys": own.keys })),
            });
            ("attention", details)
        }
        Job::Append { tokens, is_fused } => ("append", json!({ "tokens": tokens, "fused": is_fused })),
        Job::Index { requests, queries, keys } => {
            ("index", json!({ "requests": requests, "queries": queries, "keys": keys }))
        }
        Job::TopK { rows, columns } => ("top_k", json!({ "rows": rows, "columns": columns })),
        Job::Write(format, layout) => ("write", json!({ "cache_type": format, "cache_layout": layout })),
    };
    json!({
        "name": workload.name,
        "group": workload.group,
        "flops": workload.flops(),
        "bytes": workload.bytes(),
        "input_copies": workload.input_copies(true),
        operation: details,
    })
}

pub fn main(args: &Args) -> Result<Outcome> {
    let lines = Vec::from_iter(
        Workload::named(&args.draws.after(&args.names))?
            .iter()
            .map(|workload| describe(workload).to_string()),
    );
    let method = json!({ "gpu": Pace::GPU, "cpu": Pace::CPU, "least_launches": LEAST_LAUNCHES });
    writeln!(stdout(), "{{\"method\":{method},\"workloads\":[\n{}\n]}}", lines.join(",\n"))?;
    Ok(Outcome::Success)
}
