use super::modules::Modules;
use super::rules::{chip_names, circles, layers};
use xshell::Shell;

/// A crate of these files, of which the first is the root.
fn read(files: &[(&str, &str)], skips_tests: bool) -> anyhow::Result<Modules> {
    let sh = Shell::new()?;
    let folder = sh.create_temp_dir()?;
    sh.change_dir(folder.path());
    files.iter().try_for_each(|(name, text)| sh.write_file(name, text))?;
    Modules::read(&sh, files[0].0.as_ref(), skips_tests)
}

fn library(source: &str) -> Modules {
    read(&[("lib.rs", source)], true).unwrap()
}

/// Whether there is a circle when `b` uses `a`, and `a` holds `code`.
fn closes_circle(code: &str) -> bool {
    let b = "use crate::a::A; pub struct B; pub fn b() {} macro_rules! shout { () => {} } make! { pub struct Made; }";
    let root = "pub use b::{B, B as Other, b}; pub use b::*; pub use std::fmt; struct Own;";
    !circles(&library(&format!("{root} mod a {{ pub struct A; {code} }} mod b {{ {b} }}"))).is_empty()
}

#[test]
fn every_way_to_name_a_sibling_counts() {
    for code in [
        "use crate::b::B;",
        "use super::b::{self as other};",
        "use crate::b::*;",
        "use crate::B;",
        "use crate::Other;",
        "use crate::Made;",
        "use super::*; fn f(_: Vec<B>) {}",
        "fn f() { crate::b() }",
        "fn f() { use crate::B; }",
        "fn f() { assert!(matches!(x, [crate::B])) }",
        "fn f() { shout!() }",
        "macro_rules! m { () => { $crate::b::B } }",
        "mod inner { impl super::super::B {} }",
        "#[cfg(not(test))] use crate::B;",
    ] {
        assert!(closes_circle(code), "{code}");
    }
}

#[test]
fn other_names_do_not() {
    for code in [
        "use crate::{Own, fmt};",
        "use other::b::B;",
        "fn f() { ::b::b() }",
        "use super::*; struct B; fn f(_: B) {}",
        "fn f(b: u8) { print!(\"crate::B {}\", b) }",
        "/// See [`crate::B`].\nfn f() {}",
        "#[cfg(test)] mod tests { use crate::B; }",
        "#[cfg(all(test, unix))] use crate::B;",
        "#[test] fn f() { crate::b() }",
    ] {
        assert!(!closes_circle(code), "{code}");
    }
}

#[test]
fn a_suites_tests_count() {
    let source = "mod a { #[test] fn f() { crate::b::g() } } mod b { #[test] fn g() { crate::a::f() } }";
    assert_eq!(circles(&read(&[("main.rs", source)], false).unwrap()).len(), 1);
}

#[test]
fn a_circle_is_reported_with_its_members_and_places() {
    let files = [
        ("lib.rs", "mod top;"),
        ("top.rs", "mod a; mod b; #[path = \"elsewhere.rs\"] mod c; mod user { use super::a::A; } use b::B;"),
        ("top/a.rs", "use super::B; pub struct A;"),
        ("top/b/mod.rs", "mod deep; pub use deep::B;"),
        ("top/b/deep.rs", "pub struct B(crate::top::c::C);"),
        ("elsewhere.rs", "pub struct C(super::a::A);"),
    ];
    let expected = "a circle of top::a, top::b, top::c:
  top::a -> top::b: top/a.rs names super::B
  top::b -> top::c: top/b/deep.rs names crate::top::c::C
  top::c -> top::a: elsewhere.rs names super::a::A";
    assert_eq!(circles(&read(&files, true).unwrap()), [expected]);
}

#[test]
fn globs_that_lead_to_each_other_end() {
    let source = "mod a { pub use crate::b::*; fn f(_: Unknown) {} } mod b { pub use crate::a::*; }";
    assert_eq!(circles(&library(source)).len(), 1);
}

#[test]
fn a_missing_or_broken_file_is_an_error_that_names_it() {
    for files in [&[("lib.rs", "mod gone;")][..], &[("lib.rs", "mod gone;"), ("gone.rs", "fn")]] {
        assert!(read(files, true).err().unwrap().to_string().contains("gone"));
    }
}

#[test]
fn a_layer_uses_only_lower_ones() {
    let sound = "pub use ops::Op; mod abi { pub struct Word; } mod ops { pub struct Op(crate::abi::Word); }";
    assert_eq!(layers(&library(sound)), [""; 0]);
    assert_eq!(
        layers(&library(&format!("{sound} mod extra {{}} mod kv {{ mod cursor {{ use crate::Op; }} }}"))),
        [
            "lib.rs is in none of the layers abi, layout, chip, kv, plan, algorithm, pipeline, ops",
            "kv uses ops, a higher layer: lib.rs names crate::Op",
        ]
    );
}

#[test]
fn only_the_folder_of_chips_names_one() {
    let harmless = "fn f(arch: Arch) { arch.has_tma; } #[test] fn g() { Target::Hopper; }";
    assert_eq!(chip_names(&library(&format!("mod kv {{ {harmless} }}"))), [""; 0]);
    for (code, name) in [
        ("fn f() { arch == Arch::of(chip, attn_spec::Target::Hopper); }", "attn_spec::Target::Hopper"),
        ("fn f() { matches!(chip, Chip::Nvidia(90)); }", "Chip::Nvidia"),
        ("use attn_spec::Target as Kind;", "attn_spec::Target"),
    ] {
        let kernels = library(&format!("mod chip {{ mod hopper {{ {code} }} }} mod kv {{ {code} }}"));
        assert_eq!(chip_names(&kernels), [format!("lib.rs names a chip: {name}")]);
    }
}
