//! Compiled kernels on disk.
//!
//! Code is filed under a hash of its compiler, chip and source. Generating the source takes a while too, so a
//! shortcut leads there from the kernel's description and the build id of the running binary. Each file ends in
//! a checksum and appears by a rename, and anything that cannot be read or written is only a miss.

use super::names::renumbered;
use attn_kernels::{Dialect, Kernel};
use attn_spec::Result;
use sha2::{Digest, Sha256};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::Write;
use std::path::PathBuf;
use std::{env, fs};

/// Part of every hash, so that another format never meets these files.
const FORMAT: &[u8] = b"attn code 1";

type Key = [u8; 32];

pub trait Compiler: Send + Sync {
    fn dialect(&self) -> Dialect;
    /// The compiler's version, its options and the chip.
    fn identity(&self) -> String;
    fn compile(&self, source: &str) -> Result<Vec<u8>>;
}

#[derive(Debug, PartialEq)]
pub struct Code {
    pub image: Vec<u8>,
    pub shared_bytes: u32,
}

#[derive(Clone, Debug)]
pub struct CodeCache {
    folder: Option<PathBuf>,
}

fn hash(parts: &[&[u8]]) -> Key {
    let with_length =
        |hasher: Sha256, part: &&[u8]| hasher.chain_update(part.len().to_le_bytes()).chain_update(part);
    parts.iter().fold(Sha256::new_with_prefix(FORMAT), with_length).finalize().into()
}

impl CodeCache {
    pub fn new(folder: Option<PathBuf>) -> Self {
        Self { folder }
    }

    pub fn from_environment() -> Self {
        Self::new(match env::var_os("ATTN_CACHE_DIR") {
            Some(folder) => (!folder.is_empty()).then(|| folder.into()),
            None => dirs::cache_dir().map(|caches| caches.join("attn")),
        })
    }

    pub fn code(&self, kernel: &Kernel, compiler: &dyn Compiler) -> Result<Code> {
        let identity = compiler.identity();
        // Two score functions may print alike, but do not hash alike.
        let description =
            format!("{kernel:?} {}", BuildHasherDefault::<DefaultHasher>::new().hash_one(kernel));
        let shortcut =
            buildid::build_id().map(|binary| hash(&[identity.as_bytes(), binary, description.as_bytes()]));
        let known = shortcut.and_then(|shortcut| self.read(&shortcut)?.try_into().ok());
        if let Some(code) = known.and_then(|key| self.read_code(&key)) {
            return Ok(code);
        }

        let source = kernel.source(compiler.dialect())?;
        let shared_bytes = source.shared_bytes as u32;
        let key =
            hash(&[identity.as_bytes(), renumbered(&source.text).as_bytes(), &shared_bytes.to_le_bytes()]);
        let code = match self.read_code(&key) {
            Some(code) => code,
            None => {
                let image = compiler.compile(&source.text)?;
                self.write(&key, &[&image[..], &shared_bytes.to_le_bytes()].concat());
                Code { image, shared_bytes }
            }
        };
        shortcut.and_then(|shortcut| self.write(&shortcut, &key));
        Ok(code)
    }

    fn read_code(&self, key: &Key) -> Option<Code> {
        let contents = self.read(key)?;
        let (image, shared_bytes) = contents.split_last_chunk()?;
        Some(Code { image: image.to_vec(), shared_bytes: u32::from_le_bytes(*shared_bytes) })
    }

    fn path(&self, key: &Key) -> Option<PathBuf> {
        Some(self.folder.as_ref()?.join(String::from_iter(key.map(|byte| format!("{byte:02x}")))))
    }

    fn read(&self, key: &Key) -> Option<Vec<u8>> {
        let file = fs::read(self.path(key)?).ok()?;
        let (contents, checksum) = file.split_last_chunk()?;
        (hash(&[key, contents]) == *checksum).then(|| contents.to_vec())
    }

    fn write(&self, key: &Key, contents: &[u8]) -> Option<()> {
        let folder = self.folder.as_ref()?;
        fs::create_dir_all(folder).ok()?;
        // A temporary file is otherwise for its owner alone, whatever the umask.
        let mut file = tempfile::Builder::new().make_in(folder, |path| fs::File::create_new(path)).ok()?;
        file.write_all(&[contents, &hash(&[key, contents])].concat()).ok()?;
        file.persist(self.path(key)?).ok().map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::executor::driver::tests::copy_kernel;
    use attn_kernels::{Arch, PlanBlueprint};
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    fn sm(capability: u32) -> Arch {
        Arch::of(
            &attn_spec::DeviceInfo::new("", attn_spec::Chip::Nvidia(capability), 1, 0),
            attn_spec::Target::Sm80,
        )
    }

    fn kernel() -> Kernel {
        copy_kernel(sm(80), 16)
    }

    /// Its code is its name and the source's length. It counts the sources generated for it, and those compiled.
    struct Counting(&'static str, [AtomicUsize; 2]);

    impl Compiler for Counting {
        fn dialect(&self) -> Dialect {
            self.1[0].fetch_add(1, Relaxed);
            Dialect::Cuda
        }

        fn identity(&self) -> String {
            self.0.into()
        }

        fn compile(&self, source: &str) -> Result<Vec<u8>> {
            self.1[1].fetch_add(1, Relaxed);
            Ok(format!("{} {}", self.0, source.len()).into())
        }
    }

    fn fetch(folder: Option<&std::path::Path>, compiler: &'static str, kernel: Kernel) -> (Code, [usize; 2]) {
        let compiler = Counting(compiler, Default::default());
        let code = CodeCache::new(folder.map(Into::into)).code(&kernel, &compiler).unwrap();
        (code, compiler.1.map(AtomicUsize::into_inner))
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn a_hit_neither_generates_nor_compiles() {
        let folder = tempfile::tempdir().unwrap();
        let work = |compiler, kernel| fetch(Some(folder.path()), compiler, kernel).1;
        assert_eq!([work("a", kernel()), work("a", kernel())], [[1, 1], [0, 0]]);
        assert_eq!(work("b", kernel()), [1, 1], "another compiler or chip");
        assert_eq!(work("a", copy_kernel(sm(80), 8)), [1, 1], "another source");
        assert_eq!(work("a", copy_kernel(sm(89), 16)), [1, 0], "the same source");
    }

    #[test]
    fn files_have_the_permissions_of_any_new_file() {
        let folder = tempfile::tempdir().unwrap();
        let usual = fs::File::create(folder.path().join("plain")).unwrap().metadata().unwrap().permissions();
        fetch(Some(folder.path()), "a", kernel());
        let all = fs::read_dir(&folder).unwrap().map(|file| file.unwrap().metadata().unwrap().permissions());
        let all = Vec::from_iter(all);
        assert!(all.len() > 1 && all.iter().all(|permissions| *permissions == usual), "{all:?}");
    }

    #[test]
    fn a_source_hashes_alike_every_time() {
        let source = || {
            renumbered(
                &Kernel::Plan(PlanBlueprint { arch: sm(80), is_general: false })
                    .source(Dialect::Cuda)
                    .unwrap()
                    .text,
            )
        };
        assert!(source() == source());
    }

    #[test]
    fn damaged_files_are_replaced() {
        let damages: [fn(&mut Vec<u8>); 4] =
            [Vec::clear, |file| file[0] ^= 1, |file| file.truncate(33), |file| file.push(0)];
        let (folder, (right, _)) = (tempfile::tempdir().unwrap(), fetch(None, "a", kernel()));
        fetch(Some(folder.path()), "a", kernel());
        let paths = Vec::from_iter(fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path()));
        for (path, damage) in paths.iter().flat_map(|path| damages.map(|damage| (path, damage))) {
            let (sound, mut damaged) = (fs::read(path).unwrap(), fs::read(path).unwrap());
            damage(&mut damaged);
            fs::write(path, damaged).unwrap();
            assert_eq!(fetch(Some(folder.path()), "a", kernel()).0, right);
            assert_eq!(fs::read(path).unwrap(), sound);
        }
    }

    #[test]
    fn writers_may_race_and_a_folder_may_be_unusable() {
        let (folder, (right, _)) = (tempfile::tempdir().unwrap(), fetch(None, "a", kernel()));
        std::thread::scope(|scope| {
            (0..8).for_each(|_| {
                _ = scope.spawn(|| assert_eq!(fetch(Some(folder.path()), "a", kernel()).0, right))
            });
        });
        assert!(fs::read_dir(&folder).unwrap().count() <= 2, "a temporary file was left");
        let file = tempfile::NamedTempFile::new().unwrap();
        assert_eq!(fetch(Some(file.path()), "a", kernel()).0, right);
    }
}
