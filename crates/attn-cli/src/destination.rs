//! The files that the command writes: never over an input, and whole or not at all.

use anyhow::{Context, Result, ensure};
use atomic_write_file::AtomicWriteFile;
use attn_cases::CaseFile;
use same_file::{Handle, is_same_file};
use std::fs::{self, File};
use std::io::{self, BufReader, Write};
use std::path::{Path, PathBuf};

/// As many as Linux follows.
const MOST_LINKS: usize = 40;

pub struct Destination {
    path: PathBuf,
    /// Whether it is a pipe or a device, which cannot be replaced.
    is_stream: bool,
}

/// What `path` leads to, even if that does not exist yet. Replacing a link would cut it off from its file.
fn follow_links(path: &Path) -> PathBuf {
    let follow = |link: &PathBuf| Some(link.parent()?.join(link.read_link().ok()?));
    std::iter::successors(Some(path.to_owned()), follow).take(MOST_LINKS).last().unwrap_or_default()
}

impl Destination {
    /// Checks the `path` of a `flag` before any work is done.
    pub fn new<'a>(flag: &str, path: &Path, inputs: impl IntoIterator<Item = &'a Path>) -> Result<Self> {
        let named = format!("{flag} {}", path.display());
        match fs::metadata(path) {
            Ok(existing) if existing.is_file() => {
                // Opening a pipe to identify it could block.
                let is_this = |input: &&Path| input.is_file() && is_same_file(input, path).unwrap_or(false);
                if let Some(input) = inputs.into_iter().find(is_this) {
                    anyhow::bail!("{named} would overwrite the input {}", input.display());
                }
                let file = File::open(path).with_context(|| named.clone())?;
                ensure!(!CaseFile::is_case(BufReader::new(&file)), "{named} would overwrite a case file");
                ensure!(!existing.permissions().readonly(), "{named} is read-only");
                let is_stdout = Handle::from_file(file).ok() == Handle::stdout().ok();
                ensure!(!is_stdout, "{named} is the file that the standard output goes to");
            }
            Ok(existing) => {
                ensure!(!existing.is_dir(), "{named} is a folder");
                return Ok(Self { path: path.into(), is_stream: true });
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(error).context(named),
        }
        let path = follow_links(path);
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        ensure!(folder.is_dir(), "{flag}: no folder {}", folder.display());
        Ok(Self { path, is_stream: false })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Replaces the file, keeping its mode.
    pub fn write(&self, bytes: &[u8]) -> Result<()> {
        self.write_with(bytes, |_| Ok(()))
    }

    /// The same, and lends `prepare` the new file before it takes the old one's place.
    pub fn write_with(&self, bytes: &[u8], prepare: impl FnOnce(&File) -> io::Result<()>) -> Result<()> {
        let write = || {
            if self.is_stream {
                return fs::write(&self.path, bytes);
            }
            let mut file = AtomicWriteFile::open(&self.path)?;
            file.write_all(bytes)?;
            // `commit` would wait for the disk under a temporary name, which an interruption leaves behind.
            file.sync_all()?;
            prepare(file.as_file())?;
            file.commit()
        };
        write().with_context(|| format!("cannot write {}", self.path.display()))
    }
}
