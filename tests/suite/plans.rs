//! What would be launched, on GPUs that are only described.

use crate::support::{described, outline};
use attn_cases::{Operation, Workload};
use attn_kernels::Kernel;
use attn_launch::{
    Attention, Batch, Config, DType, DeviceInfo, Keys, Operands, Queries, Tensor, strategy::Tiles,
};
use std::collections::HashSet;
use std::fmt::Write;

const GPUS: [&str; 5] = ["A100", "H100", "RTX 4090", "MI355X", "MI300X"];

fn table(name: &str) -> String {
    let gpu = described(name);
    let mut text = format!("{}\ntarget {}\n\n", serde_json::to_string(gpu.device()).unwrap(), gpu.target());
    text += "            rows  warps keys stages  TMA threads shared blocks items workspace\n";
    for workload in Workload::all() {
        let (operation, sizes) = outline(&workload);
        let Operation::Attend { config, batch, .. } = &operation else { continue };
        let (attention, batch) = (Attention::new(&gpu, config.clone()).unwrap(), batch.map(|id| &sizes[*id]));
        let (items, workspace) =
            (attention.strategy(&batch).unwrap().room.splits, attention.workspace_bytes(&batch).unwrap());
        operation.launch(&gpu, &sizes).unwrap();
        let launches = gpu.executor().take_launches();
        let attend = launches.iter().find(|launch| matches!(launch.0, Kernel::Attend(_)));
        let Some((Kernel::Attend(bp), [blocks, 1])) = attend else { panic!("{launches:?}") };
        let Tiles { rows, warp_rows, column_warps, keys, stages, query_stages, .. } = bp.tiles;
        let (row_warps, tma) =
            (rows / warp_rows, bp.problem.tma_keys.map_or("-".into(), |keys| keys.to_string()));
        writeln!(
            text,
            "{:10} {rows:5} {row_warps:2} x {column_warps} {keys:4} {stages:2} + {query_stages} {tma:>4} {:7} {:5}K {blocks:6} {items:5} {:8}K",
            workload.name,
            bp.block().threads(),
            bp.block().shared_bytes().div_ceil(1024),
            workspace.div_ceil(1024),
        )
        .unwrap();
    }
    text
}

#[test]
fn workloads() {
    for name in GPUS {
        insta::assert_snapshot!(name.replace(' ', "_").to_lowercase(), table(name));
    }
}

#[test]
fn a_description_survives_serde() {
    for device in GPUS.map(|name| described(name).device().clone()) {
        assert_eq!(
            serde_json::from_str::<DeviceInfo>(&serde_json::to_string(&device).unwrap()).unwrap(),
            device
        );
    }
}

#[test]
fn every_head_size_fits_every_gpu() {
    for gpu in GPUS.map(described) {
        let sizes = || (8..=256).step_by(8);
        let config = |size| Config::new(DType::BF16, 8, 2, size);
        let configs =
            sizes().flat_map(|size| sizes().map(move |value_size| config(size).with_value_size(value_size)));
        for config in configs.chain([config(576).with_values_in_keys(512), config(576).with_value_size(512)])
        {
            let attention = Attention::new(&gpu, config).unwrap();
            for len in [1, 10, 1000] {
                assert!(
                    attention
                        .workspace_bytes(&Batch::new(1, Queries::Uniform { len }, Keys::Dense { len }))
                        .unwrap()
                        > 0
                );
            }
        }
    }
}

#[test]
fn lengths_pick_among_few_kernels_and_scratch_ignores_keys() {
    for gpu in GPUS.map(described) {
        let config = Config::new(DType::BF16, 32, 8, 128).with_causal(true);
        let (attention, mut kernels) = (Attention::new(&gpu, config.clone()).unwrap(), HashSet::new());
        for (requests, q_len) in
            [1, 3, 64, 1000].into_iter().flat_map(|r| [1, 2, 5, 17, 300, 8191].map(|q| (r, q)))
        {
            let scratch = [1, 1000, 1 << 20].map(|kv_len| {
                let tensor = |len, heads| Tensor::new(&usize::MAX, DType::BF16, [requests, len, heads, 128]);
                let batch =
                    Batch::new(requests, Queries::Uniform { len: q_len }, Keys::Dense { len: kv_len });
                let operands =
                    Operands::new(tensor(q_len, 32), tensor(kv_len, 8), tensor(kv_len, 8), tensor(q_len, 32));
                gpu.attend(&config, &batch, &operands).unwrap();
                attention.workspace_bytes(&batch).unwrap()
            });
            assert_eq!(scratch, [scratch[0]; 3]);
            // At most 128 splits of a row's 128 floats and its mass, the items, what each block carries, and a survey.
            let carried = gpu.device().multiprocessors as usize * 256 * (2 * 128 + 16) * 4;
            let surveyed = (16 << 20).min(64 * 16 * 8 * (requests * q_len / 4 + requests + 1));
            assert!(
                scratch[0] <= surveyed + requests * q_len * 32 * (128 * 130 * 4 + 84) + carried + (256 << 10)
            );
            kernels.extend(gpu.executor().take_launches().into_iter().map(|launch| launch.0));
        }
        // Those that plan and merge, and one for each class of rows.
        assert!(kernels.len() <= 5, "{kernels:#?}");
    }
}
