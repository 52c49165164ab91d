//! The cycle model on small loops whose cost can be worked out by hand.

use attn_isa::code::Listing;
use attn_isa::cycles::{Launch, Model, Stall, Work};

const MFMA: &str = "v_mfma_f32_32x32x16_bf16 v[0:15], v[16:19], v[20:23], v[0:15];";
const ADD: &str = "v_add_f32_e32 v40, v41, v42;";
const READ: &str = "ds_read_b128 v[16:19], v43;";
const LOAD: &str = "global_load_lds_dwordx4 v[44:45], off;";

/// Lays out statements that end in semicolons as a disassembly. One that ends in a colon is a label.
fn listing(source: &str) -> Listing {
    let statements = || source.split(';').map(str::trim).filter(|statement| !statement.is_empty());
    let is_code = |statement: &&str| !statement.ends_with(':');
    let lines = statements().filter(is_code).enumerate().map(|(n, statement)| {
        let label = statement.split(' ').nth(1).filter(|_| statement.contains("branch"));
        let before =
            |label| statements().take_while(|other| *other != format!("{label}:")).filter(is_code).count();
        let offset = label.map_or(0, |label| before(label).wrapping_sub(n + 1) as u16);
        format!("\t{statement} // {:012X}: {offset:08X}\n", 4 * n)
    });
    Listing::parse(&lines.collect::<String>()).unwrap()
}

fn model(blocks: u32, waves: u32, before: &str, body: &str) -> Model {
    let source = format!("s_nop 0; {before} top:; {body} s_cmp_lt_u32 s0, s1; s_cbranch_scc1 top; s_endpgm");
    Model::new(&listing(&source), Launch { blocks, waves, tile: None, lag: None }).unwrap()
}

fn path(body: &str) -> String {
    model(1, 4, "", body).waves[0].0.trip.iter().map(|step| format!("{};", step.text)).collect()
}

#[track_caller]
fn assert_near(got: f64, expected: f64) {
    assert!((got / expected - 1.0).abs() < 0.005, "{got} is not {expected}");
}

#[test]
fn an_mfma_hides_24_cycles_of_vector_work_and_none_that_is_packed() {
    let cycles = |beside: &str| model(1, 4, "", &([MFMA, beside].concat().repeat(16) + MFMA)).cycles;
    let exp = "v_exp_f32_e32 v40, v41;";
    assert_near(cycles(&ADD.repeat(6)), 17.0 * 32.0);
    assert_near(cycles(&exp.repeat(3)), 17.0 * 32.0);
    assert_near(cycles(&ADD.repeat(7)), 17.0 * 32.0 + 16.0 * 4.0);
    assert_near(cycles(&exp.repeat(4)), 17.0 * 32.0 + 16.0 * 8.0);
    assert_near(cycles("v_pk_mul_f32 v[40:41], v[42:43], v[44:45];"), 17.0 * 32.0 + 16.0 * 4.0);
    // The sum is ready 16 cycles after the unit is free.
    assert_near(cycles("v_add_f32_e32 v40, v0, v1;"), 17.0 * 32.0 + 16.0 * 20.0);
}

#[test]
fn a_broken_schedule_loses() {
    let stagger = "s_cmp_lt_u32 s2, 4; s_cbranch_scc1 first; s_setprio 1; s_barrier; first:;";
    let run = |before: &str, wait: &str, compute: &str| {
        let reads = READ.repeat(24);
        model(
            1,
            8,
            before,
            &format!("{LOAD} {reads} s_waitcnt {wait} lgkmcnt(0); s_barrier; {compute} s_barrier;"),
        )
    };
    let woven = [MFMA, &ADD.repeat(5)].concat().repeat(16);
    let good = run(stagger, "vmcnt(1)", &woven);
    assert!(good.mfma_use > 0.98, "{}", good.summary());
    assert_eq!(Vec::from_iter(good.waves.iter().map(|wave| (wave.0.lag, wave.0.priority))), [(0, 0), (1, 1)]);

    let broken = [
        (run("", "vmcnt(1)", &woven), Stall::Lds),
        (run(stagger, "vmcnt(1)", &(MFMA.repeat(16) + &ADD.repeat(80))), Stall::Vector),
        (
            run(stagger, "vmcnt(1)", &(format!("{LOAD} s_waitcnt vmcnt(0);").repeat(2) + &woven)),
            Stall::Memory,
        ),
    ];
    for (model, cause) in broken {
        assert!(model.mfma_use < 0.7 && model.stalls[0].0 == cause, "{}", model.summary());
    }
}

#[test]
fn each_half_of_a_block_may_have_its_own_loop() {
    let (compute, read) = (MFMA.repeat(16), READ.repeat(24) + "s_waitcnt lgkmcnt(0);");
    let other = format!(
        "s_cbranch_scc0 top; other:; {read} s_barrier; {compute} s_barrier; s_cmp_lt_u32 s0, s1; \
         s_cbranch_scc1 other; s_endpgm;"
    );
    let model = model(1, 8, &other, &format!("{compute} s_barrier; {read} s_barrier;"));
    assert!(model.mfma_use > 0.98, "{}", model.summary());
}

#[test]
fn the_path_has_all_of_a_tiles_work_and_nothing_rare() {
    let optional =
        |name: &str, body: &str| format!("s_cmp_lt_u32 s2, s3; s_cbranch_scc1 {name}; {body} {name}:;");
    let exps = "v_exp_f32_e32 v40, v41;".repeat(8);
    let body = [
        optional("idle", MFMA),
        optional("last", LOAD),
        optional("softmax", &exps),
        optional("rescale", "v_exp_f32_e32 v50, v50;"),
        optional("flush", "global_load_dword v50, v[44:45], off; global_store_dword v[44:45], v50, off;"),
    ];
    let path = path(&body.concat());
    assert!([MFMA, LOAD, &exps].iter().all(|work| path.contains(work)) && !path.contains("v50"), "{path}");
}

#[test]
fn the_path_takes_one_arm_of_a_choice() {
    let choice = |first: &str, second: &str| {
        path(&format!(
            "{MFMA} s_mov_b64 s[4:5], -1; s_cmp_eq_u32 s2, 0; s_cbranch_scc1 flow; {first} s_mov_b64 s[4:5], 0; \
             flow:; s_andn2_b64 vcc, exec, s[4:5]; s_cbranch_vccnz done; {second} done:;"
        ))
    };
    let waits = choice("s_waitcnt vmcnt(0);", "s_waitcnt vmcnt(4);");
    assert!(waits.contains("vmcnt(4)") && !waits.contains("vmcnt(0)"), "{waits}");
    let loads = choice(&[ADD, LOAD].concat(), LOAD);
    assert!(loads.matches(LOAD).count() == 1 && !loads.contains(ADD), "{loads}");
}

#[test]
fn waits_decide_the_bytes_in_flight() {
    let bytes = |blocks, left: u32| {
        model(blocks, 4, "", &format!("{LOAD} s_waitcnt vmcnt({left}); {MFMA}")).bytes_in_flight / 1024.0
    };
    for (blocks, left, kib) in [(1, 0, 4.0), (1, 3, 16.0), (2, 3, 32.0)] {
        assert!((0.97 * kib..=kib).contains(&bytes(blocks, left)), "{}", bytes(blocks, left));
    }
}

#[test]
fn a_tiles_work_tells_how_often_the_loop_is_unrolled() {
    let tiles = |loads, mfmas| {
        let code = listing(&format!(
            "top:; {} {} s_cbranch_scc1 top; s_endpgm",
            LOAD.repeat(loads),
            MFMA.repeat(mfmas)
        ));
        let tile = Some(Work { bytes: 4 * 1024, products: 4 * 32 * 32 * 16 });
        Model::new(&code, Launch { blocks: 1, waves: 4, tile, lag: None }).unwrap().tiles
    };
    assert_eq!([tiles(1, 1), tiles(2, 2), tiles(2, 1), tiles(1, 2)], [1, 2, 1, 1]);
}

#[test]
fn empty_simds_count_against_mfma_use() {
    assert_near(model(1, 2, "", &MFMA.repeat(8)).mfma_use, 0.5);
}

#[test]
fn what_cannot_be_modelled_is_an_error() {
    let launch = Launch { blocks: 1, waves: 4, tile: None, lag: None };
    let error = Model::new(&listing(&format!("{MFMA} s_endpgm")), launch).unwrap_err();
    assert_eq!(error.to_string(), "no loop has an MFMA");
    assert!(
        Listing::parse("hello").is_err() && Listing::parse("\t.long 0xffffffff // 00: FFFFFFFF").is_err()
    );
}
