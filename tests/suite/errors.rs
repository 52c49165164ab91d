//! What a program can tell from an error without reading its text.

use crate::simple::{Simple, one_head};
use crate::stream::Stream;
use crate::support::described;
use attn_launch::strategy::{Choice, Tiles};
use attn_launch::{Attention, Batch, Config, DType, Error, Lack, Mistake, Result, Target};
use std::fmt::Debug;

/// The argument that was refused, and why.
#[track_caller]
pub fn mistake(result: Result<impl Debug>) -> (String, Mistake) {
    match result {
        Err(Error::Invalid { argument, mistake, .. }) => (argument, mistake),
        other => panic!("{other:?} is no refusal of an argument"),
    }
}

#[test]
fn a_refusal_says_what_is_wrong_with_which_argument() {
    type Damage = fn(&mut Simple);
    let cases: [(Damage, &str, Mistake); 6] = [
        (|case| case.config.heads = 0, "heads", Mistake::Value),
        (|case| case.operands.q.dtype = DType::F16, "q", Mistake::Type),
        (|case| case.operands.k.shape[3] = 32, "k", Mistake::Shape),
        (|case| case.operands.k.strides[1] = 60, "k", Mistake::Layout),
        (|case| case.operands.out.strides[0] = 0, "out", Mistake::Layout),
        (|case| case.operands.q.offset = 8, "q", Mistake::TooSmall { needed: 2 * (8 + 128) }),
    ];
    for (damage, argument, expected) in cases {
        let mut case = Simple::dense(one_head(), 1, 2, 2);
        damage(&mut case);
        assert_eq!(mistake(case.into_case().run(&described("H100"))), (argument.into(), expected));
    }
}

#[test]
fn a_short_workspace_gives_the_size_that_it_needs() {
    let (attention, batch) = (Attention::new(&described("H100"), one_head()).unwrap(), Batch::dense(1, 1, 9));
    let mut needed = attention.workspace_bytes(&batch).unwrap();
    assert_eq!(mistake(attention.plan(&batch, &mut (needed - 1))).1, Mistake::TooSmall { needed });
    assert!(attention.plan(&batch, &mut needed).is_ok());
}

#[test]
fn a_device_says_what_it_lacks() {
    let wide = Config::new(DType::F32, 1, 1, 576).with_value_size(512);
    assert!(matches!(
        Attention::new(&described("integrated"), wide),
        Err(Error::Unsupported(Lack::Capacity(_)))
    ));
    assert!(matches!(
        described("A100").with_target(Target::Hopper),
        Err(Error::Unsupported(Lack::Instructions(_)))
    ));
}

#[test]
#[ignore = "needs the emulator: cargo xtask test"]
fn emulator_that_is_out_of_memory_says_so_and_goes_on() {
    let gpu = Stream::new(Target::Gfx950).open(Target::Gfx950);
    assert!(matches!(gpu.allocate(1 << 60), Err(Error::OutOfMemory(_))));
    assert_eq!(gpu.download(&gpu.upload(&[7]).unwrap()).unwrap(), [7]);
}

#[test]
fn a_tensor_must_have_the_elements_of_its_shape() {
    let gpu = described("H100");
    assert_eq!(gpu.upload_tensor(DType::I32, [2, 3], &[0i32; 6]).unwrap().buffer, 24);
    assert_eq!(gpu.upload_tensor(DType::I32, [2, 3], &[0u8; 24]).unwrap().buffer, 24);
    assert_eq!(gpu.allocate_tensor(DType::BF16, [2, 3]).unwrap().buffer, 12);
    assert_eq!(mistake(gpu.upload_tensor(DType::I32, [2, 3], &[0i32; 5])).1, Mistake::Shape);
    assert_eq!(mistake(gpu.upload_tensor(DType::I32, [2, 3], &[0i64; 3])).1, Mistake::Type);
    assert_eq!(mistake(gpu.upload_tensor(DType::I32, [2, 3], &[(); 6])).1, Mistake::Type);
    for dtype in [DType::Bool, DType::F32] {
        assert_eq!(mistake(gpu.allocate_tensor(dtype, [1 << 40, 1 << 40])).1, Mistake::Shape);
    }
}

#[test]
fn a_forced_choice_is_checked_like_a_tables() {
    let (gpu, batch) = (described("H100"), Batch::dense(1, 1, 9));
    let plan = |config, choice| Attention::new(&gpu, config)?.with_choice(choice).plan_owned(batch.clone());
    let tiles = Attention::new(&gpu, one_head()).unwrap().strategy(&batch.map(|size| size)).unwrap().tiles;
    let sound = Choice { tiles, waves: Some(2) };
    assert!(plan(one_head(), Some(sound)).is_ok());
    for (config, choice) in [
        (one_head(), Choice { tiles: Tiles { keys: 4096, ..tiles }, ..sound }),
        (one_head(), Choice { tiles: Tiles { rows: 0, ..tiles }, ..sound }),
        (one_head(), Choice { waves: Some(usize::MAX), ..sound }),
        (one_head().with_batch_invariant(true), sound),
    ] {
        assert_eq!(mistake(plan(config, Some(choice))), ("choice".into(), Mistake::Value));
    }
}
