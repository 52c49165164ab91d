//! The Python package's tests, on a wheel that is installed outside the checkout.

use crate::packages::tool_folder;
use crate::root;
use anyhow::Result;
use xshell::{Shell, cmd};

/// It needs `tools::PYTORCH`. `environment` has the emulator. A `full` run downloads models.
pub fn test(sh: &Shell, environment: &[String], full: bool) -> Result<()> {
    let (folder, tools) = (sh.create_temp_dir()?, tool_folder("pytorch"));
    let (folder, tests) = (folder.path(), root().join("python/tests"));
    cmd!(sh, "{tools}/bin/maturin build --profile quick --compatibility linux --out {folder}").run()?;
    let wheel = sh.read_dir(folder)?;
    let quiet = ["--quiet", "--disable-pip-version-check", "--root-user-action=ignore"];
    cmd!(sh, "python3 -m pip install {quiet...} --no-deps --target {folder}/site {wheel...}").run()?;

    let _outside = sh.push_dir(folder);
    let chosen = if full { "" } else { "not hub" };
    let pytest =
        cmd!(sh, "env {environment...} python3 -m pytest -q -rs -p no:cacheprovider -m {chosen} {tests}");
    Ok(pytest.env("PYTHONPATH", std::env::join_paths([folder.join("site"), tools])?).quiet().run()?)
}
