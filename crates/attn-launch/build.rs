//! Lists the tables in `tuning/`, so that a new one is embedded without an edit.

use std::path::PathBuf;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=tuning");
    let mut tables =
        fs::read_dir("tuning")?.map(|entry| entry?.path().canonicalize()).collect::<io::Result<Vec<_>>>()?;
    tables.retain(|path| path.extension().is_some_and(|extension| extension == "json"));
    tables.sort();
    let includes: String = tables.iter().map(|path| format!("include_bytes!({path:?}), ")).collect();
    fs::write(PathBuf::from_iter(env::var_os("OUT_DIR")).join("tuning.rs"), format!("&[{includes}]"))
}
