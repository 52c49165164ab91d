//! A model's files, from a folder or the hub.

use anyhow::{Context, Result, ensure};
use std::path::{Path, PathBuf};
use std::{fs, io};
use tokenizers::Tokenizer;
use ureq::tls::{RootCerts, TlsConfig};

/// Finds a file, downloading it into the user's cache folder the first time.
pub fn fetch(model: &str, name: &str) -> Result<PathBuf> {
    if Path::new(model).is_dir() {
        return Ok(Path::new(model).join(name));
    }
    let is_name = |part: &str| part.starts_with(char::is_alphanumeric);
    ensure!(
        model.split('/').count() == 2 && model.split('/').all(is_name),
        "{model} is no folder or hub name"
    );
    let folder =
        dirs::cache_dir().context("no cache folder: give --model a folder")?.join("attn-models").join(model);
    if !folder.join(name).exists() {
        let url = format!("https://huggingface.co/{model}/resolve/main/{name}");
        eprintln!("downloading {url}");
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build();
        let response = ureq::get(&url).config().tls_config(tls).build().call().context(url)?;
        fs::create_dir_all(&folder)?;
        let mut partial = tempfile::NamedTempFile::new_in(&folder)?;
        io::copy(&mut response.into_body().into_reader(), &mut partial)?;
        partial.persist(folder.join(name))?;
    }
    Ok(folder.join(name))
}

pub fn read(model: &str, name: &str) -> Result<Vec<u8>> {
    let path = fetch(model, name)?;
    fs::read(&path).with_context(|| path.display().to_string())
}

pub fn tokenizer(model: &str) -> Result<Tokenizer> {
    Tokenizer::from_bytes(read(model, "tokenizer.json")?).map_err(anyhow::Error::from_boxed)
}
