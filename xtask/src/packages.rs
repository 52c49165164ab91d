//! What tasks install: from pip and conda-forge into `target/tools`, and from apt into the system.

use crate::target_dir;
use anyhow::{Context, Result, ensure};
use std::fmt;
use std::io::{self, BufRead, IsTerminal, Write};
use std::path::PathBuf;
use xshell::{Shell, cmd};

pub enum Packages {
    Pip { folder: &'static str, flags: &'static [&'static str], names: &'static [&'static str] },
    Conda { folder: &'static str, names: &'static [&'static str] },
    Apt { are_present: fn(&Shell) -> bool, names: &'static [&'static str] },
}

/// Where pip or micromamba puts a set of packages.
pub fn tool_folder(name: &str) -> PathBuf {
    target_dir().join("tools").join(name)
}

impl fmt::Display for Packages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pip { folder, names, .. } => {
                write!(f, "{}, with python3's pip into {}", names.join(" "), tool_folder(folder).display())
            }
            Self::Conda { folder, names } => {
                write!(
                    f,
                    "{}, with micromamba from conda-forge into {}",
                    names.join(" "),
                    tool_folder(folder).display()
                )
            }
            Self::Apt { names, .. } => write!(f, "{}, with apt-get as root", names.join(" ")),
        }
    }
}

impl Packages {
    fn are_present(&self, sh: &Shell) -> bool {
        match self {
            Self::Pip { folder, .. } => tool_folder(folder).exists(),
            Self::Conda { folder, .. } => tool_folder(folder).join("complete").exists(),
            Self::Apt { are_present, .. } => are_present(sh),
        }
    }

    fn install(&self, sh: &Shell) -> Result<()> {
        match *self {
            Self::Pip { folder, flags, names } => {
                let folder = tool_folder(folder);
                let partial = folder.with_extension("partial");
                sh.remove_path(&partial)?;
                let quiet = ["--quiet", "--disable-pip-version-check", "--root-user-action=ignore"];
                cmd!(sh, "python3 -m pip install {quiet...} {flags...} --target {partial} {names...}")
                    .run()?;
                Ok(std::fs::rename(partial, folder)?)
            }
            // Its files name their own folder, so that cannot be renamed.
            Self::Conda { folder, names } => {
                let folder = tool_folder(folder);
                sh.remove_path(&folder)?;
                cmd!(
                    sh,
                    "micromamba create --quiet --yes --prefix {folder} --channel conda-forge {names...}"
                )
                .run()?;
                Ok(sh.write_file(folder.join("complete"), "")?)
            }
            Self::Apt { names, .. } => {
                let sudo = (cmd!(sh, "id -u").quiet().read()? != "0").then_some("sudo");
                cmd!(sh, "env {sudo...} apt-get update -qq").run()?;
                Ok(cmd!(sh, "env {sudo...} apt-get install -qq -y --no-install-recommends {names...}")
                    .run()?)
            }
        }
    }
}

/// Lists what is `missing`, and fails unless the `user`, if there is one, agrees.
fn announce(missing: &[&Packages], user: Option<impl BufRead>, mut out: impl Write) -> Result<()> {
    if missing.is_empty() {
        return Ok(());
    }
    writeln!(out, "This task is about to install:")?;
    missing.iter().try_for_each(|packages| writeln!(out, "  {packages}"))?;
    let Some(user) = user else { return Ok(()) };
    write!(out, "Go on? [y/N] ")?;
    let answer = user.lines().next().transpose()?.unwrap_or_default();
    let agrees = ["y", "yes"].contains(&&*answer.trim().to_lowercase());
    ensure!(agrees, "nothing was installed; `cargo test` runs the tests that need only Rust");
    Ok(())
}

/// What is missing of `needed`, having said so and, at a terminal, asked.
pub fn agree<'a>(sh: &Shell, needed: impl IntoIterator<Item = &'a Packages>) -> Result<Vec<&'a Packages>> {
    let missing = Vec::from_iter(needed.into_iter().filter(|packages| !packages.are_present(sh)));
    let is_attended = io::stdin().is_terminal() && io::stderr().is_terminal() && sh.var_os("CI").is_none();
    announce(&missing, is_attended.then(|| io::stdin().lock()), io::stderr()).map(|()| missing)
}

pub fn install(sh: &Shell, agreed: &[&Packages]) -> Result<()> {
    agreed
        .iter()
        .try_for_each(|packages| packages.install(sh).with_context(|| format!("cannot install {packages}")))
}

pub fn require(sh: &Shell, needed: &[Packages]) -> Result<()> {
    install(sh, &agree(sh, needed)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLANG: Packages = Packages::Apt { are_present: |_| false, names: &["clang", "lld"] };
    const LIST: &str = "This task is about to install:\n  clang lld, with apt-get as root\n";

    /// Whether it goes on, and what it says.
    fn dialogue(missing: &[&Packages], answer: Option<&str>) -> (bool, String) {
        let mut said = Vec::new();
        let goes_on = announce(missing, answer.map(str::as_bytes), &mut said).is_ok();
        (goes_on, String::from_utf8(said).unwrap())
    }

    #[test]
    fn a_user_must_say_yes() {
        for (answer, goes_on) in
            [("y\n", true), (" Yes\r\n", true), ("n\n", false), ("\n", false), ("", false)]
        {
            assert_eq!(dialogue(&[&CLANG], Some(answer)), (goes_on, format!("{LIST}Go on? [y/N] ")));
        }
    }

    #[test]
    fn a_script_is_told_but_not_asked() {
        assert_eq!(dialogue(&[&CLANG], None), (true, LIST.into()));
    }

    #[test]
    fn nothing_is_said_if_nothing_is_missing() {
        assert_eq!(dialogue(&[], Some("n\n")), (true, String::new()));
    }
}
