//! A tuning table's file, which one search at a time may write, so that none loses another's results.

use crate::destination::Destination;
use anyhow::{Result, ensure};
use same_file::Handle;
use std::fs::{File, TryLockError};
use std::io::Read;

/// The lock is on the file itself, so it holds through any link and leaves nothing behind.
pub struct Locked {
    destination: Destination,
    /// The file as it was found, which a hard link still leads to.
    _found: File,
    /// The file that has replaced it.
    saved: Option<File>,
}

impl Locked {
    /// The lock, and the file's bytes: none if it is new.
    pub fn open(destination: Destination) -> Result<(Self, Vec<u8>)> {
        let path = destination.path();
        let mut file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        ensure!(file.metadata()?.is_file(), "a table must be an ordinary file");
        let is_ours = match file.try_lock() {
            // Another search may have replaced the file since it was opened.
            Ok(()) => Handle::from_file(file.try_clone()?)? == Handle::from_path(path)?,
            Err(TryLockError::WouldBlock) => false,
            Err(TryLockError::Error(error)) => return Err(error.into()),
        };
        ensure!(is_ours, "another `attn tune` is writing to this table");
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        Ok((Self { destination, _found: file, saved: None }, bytes))
    }

    /// Replaces the file with one that is already locked.
    pub fn save(&mut self, bytes: &[u8]) -> Result<()> {
        let mut new = None;
        self.destination.write_with(bytes, |file| Ok(new.insert(file.try_clone()?).try_lock()?))?;
        self.saved = new;
        Ok(())
    }
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;
    use std::fs;
    use std::path::Path;

    #[test]
    fn a_table_has_one_writer_under_any_name() {
        let (folder, elsewhere) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let open = |path: &Path| Locked::open(Destination::new("--table", path, None)?);
        let [table, neighbour] = ["a.json", "b.json"].map(|name| folder.path().join(name));
        let [soft, hard] = ["soft", "hard"].map(|name| elsewhere.path().join(name));
        std::os::unix::fs::symlink(&table, &soft).unwrap();

        let (mut first, bytes) = open(&soft).unwrap();
        assert_eq!(bytes, b"");
        fs::hard_link(&table, &hard).unwrap();
        for contents in ["one", "two", "three"] {
            for path in [&table, &soft, &hard] {
                assert!(open(path).err().unwrap().to_string().starts_with("another `attn tune`"));
            }
            first.save(contents.as_bytes()).unwrap();
        }
        open(&neighbour).unwrap();
        drop(first);
        assert_eq!(open(&table).unwrap().1, b"three");
        assert!(soft.is_symlink() && fs::read_dir(&folder).unwrap().count() == 2);
    }
}
