//! Your own mask: several documents are packed into one sequence, and a token sees only its own.
//!
//! ```sh
//! cargo run --release -p attn-launch --features cuda,hip --example documents
//! ```

use attn_launch::score::prelude::*;
use attn_launch::{Attention, Batch, Config, DType, Gpu, Keys, Operands, Queries, Result};
use half::bf16;

/// Reads one tensor: each position's document.
struct SameDocument;

#[cube]
fn document(position: u32, extras: &Sequence<View>) -> i32 {
    extras.index(0usize).get_int(position, 0, 0, 0)
}

#[cube]
impl Score for SameDocument {
    const EXTRAS: usize = 1;

    fn score(score: f32, _pair: &Pair, _extras: &Sequence<View>) -> f32 {
        score
    }

    fn is_visible(pair: &Pair, extras: &Sequence<View>) -> bool {
        document(pair.key, extras) == document(pair.position as u32, extras)
    }
}

/// Documents are numbered in order, so the ends of a span tell all.
#[cube]
impl TileScore for SameDocument {
    fn hides(span: &Span, extras: &Sequence<View>) -> bool {
        document(span.last_key, extras) < document(span.first_position as u32, extras)
            || document(span.first_key, extras) > document(span.last_position as u32, extras)
    }

    fn leaves_untouched(span: &Span, extras: &Sequence<View>) -> bool {
        let (first, last) =
            (span.first_key.min(span.first_position as u32), span.last_key.max(span.last_position as u32));
        document(first, extras) == document(last, extras)
    }
}

fn main() -> Result<()> {
    use attn_launch::Tensor;
    const DOCUMENTS: [i32; 6] = [0, 0, 0, 1, 1, 2];
    let (len, size) = (DOCUMENTS.len(), 64);
    let gpu = Gpu::cuda(0).or_else(|_| Gpu::hip(0))?;
    let config = Config::new(DType::BF16, 1, 1, size).with_causal(true);
    let attention = Attention::new(&gpu, config)?.with_tile_score::<SameDocument>();

    // Queries and keys of zero weigh all visible keys alike, and each value is its position.
    let values: Vec<_> =
        (0..len * size).flat_map(|i| bf16::from_f32((i / size) as f32).to_le_bytes()).collect();
    let (zeros, values) = (gpu.upload(&vec![0; values.len()])?, gpu.upload(&values)?);
    let (documents, out) =
        (gpu.upload(DOCUMENTS.map(i32::to_le_bytes).as_flattened())?, gpu.allocate(2 * len * size)?);
    let rows = |buffer| Tensor::new(buffer, DType::BF16, [1, len, 1, size]);
    let operands = Operands::new(rows(&zeros), rows(&zeros), rows(&values), rows(&out))
        .with_extras([Tensor::new(&documents, DType::I32, [len])]);

    let batch = Batch::new(1, Queries::Uniform { len }, Keys::Dense { len });
    let mut workspace = gpu.allocate(attention.workspace_bytes(&batch)?)?;
    attention.run(&attention.plan(&batch, &mut workspace)?, &operands)?;

    let out = gpu.download(&out)?;
    let means: Vec<_> =
        out.chunks(2 * size).map(|row| bf16::from_le_bytes([row[0], row[1]]).to_f32()).collect();
    println!("the mean position that each token sees: {means:?}");
    assert_eq!(means, [0.0, 0.5, 1.0, 3.0, 3.5, 5.0]);
    Ok(())
}
