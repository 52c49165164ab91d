//! The interpreter on small kernels. They use clang's builtins, so that the encodings are the compiler's and not ours.

use attn_isa::code::Listing;
use attn_isa::run::{Grid, Kernel};
use std::process::Command;

const FLAGS: &str =
    "-x hip --offload-arch=gfx950 --offload-device-only --no-gpu-bundle-output -nogpuinc -nogpulib -O3";
const PRELUDE: &str = r#"
    template <class T, int N> using Vector = T __attribute__((ext_vector_type(N)));
    #define AMD(name) __builtin_amdgcn_##name
    #define BITS(...) __builtin_bit_cast(unsigned, __VA_ARGS__)
    #define LDS(T, at) (T __attribute__((address_space(3)))*)(at)
    extern __attribute__((shared, aligned(16))) unsigned lds[];
    extern "C" __attribute__((global)) void kernel(unsigned* in, unsigned* out) {
        const unsigned t = AMD(workitem_id_x)();
"#;

/// Runs a kernel's body in one block, and gives the 2048 words of `out`.
fn launch(body: &str, input: &[u32], threads: u32, is_reversed: bool) -> Result<Vec<u32>, String> {
    let folder = tempfile::tempdir().unwrap();
    let (source, object) = (folder.path().join("kernel.hip"), folder.path().join("kernel.hsaco"));
    std::fs::write(&source, [PRELUDE, body, "}"].concat()).unwrap();
    let compiled = Command::new("clang++-22")
        .args(FLAGS.split(' '))
        .arg(&source)
        .arg("-o")
        .arg(&object)
        .output()
        .unwrap();
    assert!(compiled.status.success(), "{}", String::from_utf8_lossy(&compiled.stderr));

    let mut vectors = [input.to_vec(), vec![0; 2048]];
    let buffers =
        vectors.each_mut().map(|words| words.as_mut_ptr_range()).map(|at| at.start as usize..at.end as usize);
    let arguments = [buffers[0].start, buffers[1].start].map(usize::to_le_bytes).concat();
    let grid = Grid { blocks: [1; 3], threads, lds_bytes: 4096, is_reversed };
    Kernel::load(&std::fs::read(&object).unwrap(), &Listing::read(&object).unwrap())
        // SAFETY: the buffers are the two vectors, which are not touched meanwhile.
        .and_then(|mut kernel| unsafe { kernel.launch(grid, &arguments, &buffers) })
        .map(|()| vectors[1].clone())
        .map_err(|error| format!("{error:#}"))
}

/// The values of some expressions in each lane of a wave.
fn evaluate<const N: usize>(before: &str, expressions: [&str; N], input: &[u32]) -> [Vec<u32>; N] {
    let stores =
        expressions.iter().enumerate().map(|(n, value)| format!("out[{n} * 64 + t] = BITS({value});"));
    let out = launch(&format!("{before} {}", String::from_iter(stores)), input, 64, false).unwrap();
    std::array::from_fn(|n| out[64 * n..][..64].to_vec())
}

fn by_lane(value: impl Fn(u32) -> u32) -> Vec<u32> {
    (0..64).map(value).collect()
}

#[test]
#[ignore = "needs clang 22: cargo xtask test"]
fn toolkit_lanes_are_exchanged() {
    let swaps = "auto rows = AMD(permlane16_swap)(t, 100 + t, false, false); \
                 auto halves = AMD(permlane32_swap)(t, 100 + t, false, false);";
    let runs = |starts: [u32; 4]| by_lane(|lane| starts[lane as usize / 16] + lane % 16);
    assert_eq!(
        evaluate(swaps, ["+rows[0]", "+rows[1]", "+halves[0]", "+halves[1]"], &[]),
        [[0, 100, 32, 132], [16, 116, 48, 148], [0, 16, 100, 116], [32, 48, 132, 148]].map(runs)
    );
    let moves = [
        "AMD(update_dpp)(99u, t, 0xb1, 15, 15, false)",
        "AMD(update_dpp)(99u, t, 0x112, 15, 15, false)",
        "AMD(update_dpp)(99u, t, 0x102, 15, 15, true)",
        "AMD(update_dpp)(99u, t, 0x121, 15, 1, false)",
        "AMD(update_dpp)(99u, t, 0x142, 10, 15, false)",
        "t + AMD(update_dpp)(0u, t, 0x140, 15, 15, true)",
        "AMD(ds_swizzle)(t, 0x401f)",
    ];
    let expected = [
        by_lane(|lane| lane ^ 1),
        by_lane(|lane| if lane % 16 < 2 { 99 } else { lane - 2 }),
        by_lane(|lane| if lane % 16 < 14 { lane + 2 } else { 0 }),
        by_lane(|lane| [lane + 15, lane.wrapping_sub(1), 99][(lane % 16).div_ceil(3).min(2) as usize]),
        by_lane(|lane| [99, 15, 99, 47][lane as usize / 16]),
        by_lane(|lane| lane / 16 * 32 + 15),
        by_lane(|lane| lane ^ 16),
    ];
    assert_eq!(evaluate("", moves, &[]), expected);
}

#[test]
#[ignore = "needs clang 22: cargo xtask test"]
fn toolkit_narrow_floats_are_converted() {
    // From its lowest byte, x is 1, -2, 0.5 and 448 in e4m3. The scale's mantissa must not count.
    let before =
        "unsigned x = in[t / 64]; float scale = in[1] * 1.25f, a = in[1] * 1.375f, b = in[1] * -300.0f;";
    let cases = [
        ("+AMD(cvt_pk_f32_fp8)(x, true)[1]", 448f32.to_bits()),
        ("AMD(cvt_f32_bf8)(x, 1)", (-2f32).to_bits()),
        ("AMD(cvt_scalef32_f32_fp8)(x, scale, 2)", 1f32.to_bits()),
        ("AMD(cvt_scalef32_pk_bf16_fp8)(x, scale, false)", 0xc080_4000),
        ("AMD(cvt_scalef32_pk_f16_fp8)(x, 1.0f, true)", 0x5f00_3800),
        ("AMD(cvt_scalef32_pk_bf16_fp4)(x, scale, 3)", 0x4140_c100),
        ("+AMD(cvt_scalef32_pk_f32_fp4)(x, 1.0f, 2)[1]", 1.5f32.to_bits()),
        ("AMD(cvt_pk_fp8_f32)(a, b, x, true)", 0xff43_c038),
        ("AMD(cvt_pk_bf8_f32)(a, b, x, false)", 0x7e30_e142),
        (
            "AMD(cvt_scalef32_pk_fp8_f32)(__builtin_bit_cast(Vector<short, 2>, x), a, b, scale, true)",
            0xf93b_c038,
        ),
        ("AMD(cvt_scalef32_pk_fp4_f32)(x, a, b, scale, 1)", 0x7e30_f338),
        ("AMD(cvt_scalef32_pk_fp4_f32)(x, a, b, scale, 2)", 0x7ef3_c038),
    ];
    let got = evaluate(before, cases.map(|case| case.0), &[0x7e30_c038, 2]);
    for ((expression, expected), got) in cases.into_iter().zip(got) {
        assert_eq!(got, [expected; 64], "{expression}");
    }
}

#[test]
#[ignore = "needs clang 22: cargo xtask test"]
fn toolkit_packed_f32_picks_and_negates_halves() {
    let before = r#"Vector<float, 2> a = {2, 3}, b = {5, 7}, c = {11, 13}, d;
        asm("v_pk_fma_f32 %0, %1, %2, %3 op_sel:[1,0,0] op_sel_hi:[0,1,0] neg_hi:[0,0,1]" : "=v"(d) : "v"(a), "v"(b), "v"(c));"#;
    assert_eq!(evaluate(before, ["+d[0]", "+d[1]"], &[]), [26f32, 3.0].map(|x| vec![x.to_bits(); 64]));
}

#[test]
#[ignore = "needs clang 22: cargo xtask test"]
fn toolkit_bytes_are_read_transposed() {
    // Each byte holds its row and its column, in rows of 16.
    let before = "((Vector<unsigned, 2>*)lds)[t] = ((Vector<unsigned, 2>*)in)[t]; typedef Vector<int, 2> Two; \
                  Two x = AMD(ds_read_tr8_b64_v2i32)(LDS(Two, lds + 2 * t));";
    let input =
        Vec::from_iter((0..128).map(|word| u32::from_le_bytes([0, 1, 2, 3].map(|n| (4 * word + n) as u8))));
    let column = |first: u32| {
        by_lane(|lane| {
            u32::from_le_bytes([0, 1, 2, 3].map(|n| (16 * (lane / 16 * 8 + first + n) + lane % 16) as u8))
        })
    };
    assert_eq!(evaluate(before, ["+x[0]", "+x[1]"], &input), [column(0), column(4)]);
}

#[test]
#[ignore = "needs clang 22: cargo xtask test"]
fn toolkit_the_deep_mfma_multiplies_and_scales() {
    // A is e4m3 and B is e2m1, whose layouts differ. Both hold small integers.
    let (a, b) =
        (|row: usize, k: usize| (row + k * k) % 5, |k: usize, column: usize| (k * (column + 3) / 2) % 5);
    let (mut a_bytes, mut b_bytes) = ([0u8; 64 * 32], [0u8; 64 * 32]);
    for (n, k) in (0..32).flat_map(|n| (0..64).map(move |k| (n, k))) {
        a_bytes[32 * (n + k / 16 % 2 * 32) + k / 32 * 16 + k % 16] = [0, 0x38, 0x40, 0x44, 0x48][a(n, k)];
        b_bytes[32 * (n + k / 32 * 32) + k % 32 / 2] |= [0, 2, 4, 5, 6][b(k, n)] << (k % 2 * 4);
    }
    let input =
        Vec::from_iter([a_bytes, b_bytes].concat().as_chunks().0.iter().copied().map(u32::from_le_bytes));
    // With scales, A's second 32 columns count twice and all of B four times.
    for (scales, weights) in [("0, 0, 0, 0", [1, 1]), ("1, (127 + t / 32) << 8, 2, 129 << 16", [4, 8])] {
        let body = format!(
            "auto from = (Vector<int, 8>*)in; ((Vector<float, 16>*)out)[t] = \
             AMD(mfma_scale_f32_32x32x64_f8f6f4)(from[t], from[64 + t], Vector<float, 16>(1), 0, 4, {scales});"
        );
        for (at, got) in launch(&body, &input, 64, false).unwrap()[..1024].iter().enumerate() {
            let (row, column) = (at % 16 / 4 * 8 + at / 512 * 4 + at % 4, at / 16 % 32);
            let expected: usize = (0..64).map(|k| weights[k / 32] * a(row, k) * b(k, column)).sum();
            assert_eq!(f32::from_bits(*got), 1.0 + expected as f32, "{scales}: row {row}, column {column}");
        }
    }
}

#[test]
#[ignore = "needs clang 22: cargo xtask test"]
fn toolkit_a_load_to_lds_lands_at_its_wait() {
    let read = |left: u32| {
        let before = format!(
            r#"asm volatile("s_setprio 1\n s_mov_b32 m0, 16\n s_nop 0\n global_load_lds_dwordx4 %0, %1\n"
                "global_load_lds_dwordx4 %0, %1 offset:1024\n s_waitcnt vmcnt({left})" :: "v"(16 * t), "s"(in) : "memory");"#
        );
        evaluate(&before, ["lds[4 + t]", "lds[260 + t]"], &Vec::from_iter(0..512))
    };
    assert_eq!(read(0), [by_lane(|lane| lane), by_lane(|lane| 256 + lane)]);
    assert_eq!(read(1), [by_lane(|lane| lane), vec![u32::MAX; 64]]);
}

#[test]
#[ignore = "needs clang 22: cargo xtask test"]
fn toolkit_a_barrier_waits_for_no_access() {
    let run = |first: &str, wait: &str, second: &str, is_reversed| {
        let body = format!(
            r#"unsigned x; asm volatile("{first}\n {wait}\n s_barrier\n {second}\n s_waitcnt lgkmcnt(0)"
                : "=&v"(x) : "v"(4 * t), "v"(4 * (t ^ 64)), "v"(t) : "memory"); out[t] = x;"#
        );
        launch(&body, &[], 128, is_reversed).map(|out| out[..128].to_vec())
    };
    let (write, read, wait) = ("ds_write_b32 %1, %3", "ds_read_b32 %0, %2", "s_waitcnt lgkmcnt(0)");
    for is_reversed in [false, true] {
        assert_eq!(run(write, wait, read, is_reversed).unwrap(), Vec::from_iter((0..128).map(|t| t ^ 64)));
        assert!(run(write, "", read, is_reversed).unwrap().contains(&u32::MAX));
        assert!(run(read, wait, write, is_reversed).is_ok());
        assert!(run(read, "", write, is_reversed).unwrap_err().contains("another wave wrote LDS"));
    }
}

#[test]
#[ignore = "needs clang 22: cargo xtask test"]
fn toolkit_faults_are_named() {
    let early = "is used before a wait has counted its load";
    let faults = [
        ("global_load_dword v9, %0, %1; v_mov_b32 v8, v9", early),
        ("ds_read_b32 v8, %0; ds_read_b32 v9, %0; s_waitcnt lgkmcnt(1); v_mov_b32 v8, v9", early),
        ("s_load_dword s20, %1, 0; ds_read_b32 v9, %0; s_waitcnt lgkmcnt(1); s_mov_b32 s21, s20", early),
        ("global_load_dword v9, %0, %1 offset:4", "an access outside a buffer"),
        ("ds_read_b32 v9, %0 offset:4000", "an access outside LDS"),
        ("s_mov_b32 m0, 0; global_load_lds_dword %0, %1", "m0 needs 1 wait states"),
        (
            "v_readfirstlane_b32 s20, %0; s_nop 3; global_load_dword v9, %0, s[20:21]",
            "s20 needs 5 wait states",
        ),
        ("v_mov_b32 v8, 0; v_permlane32_swap_b32 v8, v9", "v8 needs 2 wait states"),
        ("v_sad_u8 v8, v9, v9, v9", "v_sad_u8 v8, v9, v9, v9: an unknown instruction"),
        ("v_add_f32 v8, v9, v9 mul:2", "an unknown modifier, mul"),
    ];
    for (code, symptom) in faults {
        let code = code.replace(';', "\\n");
        let body = format!(r#"asm volatile("{code}" :: "v"(4 * t), "s"(in) : "v8", "v9", "s20", "s21");"#);
        let error = launch(&body, &[0; 64], 64, false).expect_err(&code);
        assert!(error.contains(symptom), "{code}: {error}");
    }
}
