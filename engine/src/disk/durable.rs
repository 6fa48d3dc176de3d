//! File operations that survive power loss once they return, with errors that name the path.
//! Each is a [`fail_point`].

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use embank_api::{Code, Context, Result};

use super::fail_point;

/// Names the path in an IO error. A file that we wrote and that is gone is damage, not a hiccup.
pub fn at<T>(path: &Path, result: io::Result<T>) -> Result<T> {
    let gone = result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::NotFound);
    result.or_code(if gone { Code::Corrupt } else { Code::Unavailable }, path.display())
}

/// Works on files and folders.
pub fn sync(path: &Path) -> Result<()> {
    fail_point(format_args!("sync {}", path.display()))?;
    at(path, File::open(path).and_then(|file| file.sync_all()))
}

pub fn sync_parent(path: &Path) -> Result<()> {
    sync(&at(path, std::path::absolute(path))?.with_file_name(""))
}

pub fn create_folder(path: &Path) -> Result<()> {
    let missing: Vec<_> =
        path.ancestors().take_while(|above| above.file_name().is_some() && !above.exists()).collect();
    at(path, fs::create_dir_all(path))?;
    missing.into_iter().try_for_each(sync_parent)
}

pub fn rename(from: &Path, to: &Path) -> Result<()> {
    fail_point(format_args!("rename {}", from.display()))?;
    at(to, fs::rename(from, to))?;
    sync_parent(to)
}

/// Replaces the file as a whole.
pub fn write(path: &Path, contents: &[u8]) -> Result<()> {
    let draft = path.with_added_extension("new");
    fail_point(format_args!("write {}", draft.display()))?;
    at(
        &draft,
        File::create(&draft).and_then(|mut file| file.write_all(contents).and_then(|()| file.sync_all())),
    )?;
    rename(&draft, path)
}

pub fn write_json(path: &Path, value: &impl serde::Serialize) -> Result<()> {
    write(path, &serde_json::to_vec_pretty(value).or_code(Code::Internal, path.display())?)
}

pub fn read_json<T: serde::de::DeserializeOwned>(path: &Path, format: u32) -> Result<T> {
    let bytes = at(path, fs::read(path))?;
    embank_api::checkpoint::parse_versioned(&bytes, format).map_err(|error| error.within(path.display()))
}

/// Removes a file or a folder if it is there. A crash may undo this.
pub fn remove(path: &Path) -> Result<()> {
    fail_point(format_args!("remove {}", path.display()))?;
    match if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) } {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => at(path, result),
    }
}

/// The names and paths in a folder, sorted.
pub fn list(folder: &Path) -> Result<Vec<(String, PathBuf)>> {
    let named = |entry: fs::DirEntry| (entry.file_name().to_string_lossy().into_owned(), entry.path());
    let mut entries: Vec<_> =
        at(folder, fs::read_dir(folder).and_then(|all| all.map(|entry| entry.map(named)).collect()))?;
    entries.sort();
    Ok(entries)
}
