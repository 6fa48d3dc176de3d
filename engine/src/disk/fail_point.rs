//! Lets a test stop the program at any step that changes a disk or a bucket.
//!
//! `EMBANK_FAIL_POINT` names a file. While that holds `ACTION SKIP TEXT`, `SKIP` steps whose
//! description contains `TEXT` pass. At the next, the description is left in `<file>.hit`, and the
//! action is taken: `kill` the process, report an `error`, or `pause` until `<file>.hit` is removed.

use std::fmt::Arguments;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use embank_api::{Code, Result};
use parking_lot::Mutex;

static CONTROL: LazyLock<Option<PathBuf>> =
    LazyLock::new(|| std::env::var_os("EMBANK_FAIL_POINT").map(PathBuf::from));

pub fn fail_point(step: Arguments) -> Result<()> {
    let Some(control) = &*CONTROL else { return Ok(()) };
    let hit = control.with_added_extension("hit");
    match action_at(&step.to_string(), control, &hit).as_deref() {
        Some("kill") => kill_self(),
        Some("error") => return Err(Code::Unavailable.error(format!("a fail point stopped: {step}"))),
        Some("pause") => {
            while hit.exists() {
                std::thread::sleep(Duration::from_millis(10));
            }
        }
        _ => {}
    }
    Ok(())
}

fn action_at(step: &str, control: &Path, hit: &Path) -> Option<String> {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    let order = fs::read_to_string(control).ok()?;
    let mut words = order.trim_end().splitn(3, ' ');
    let (action, skip, text) =
        (words.next()?, words.next()?.parse::<u64>().ok()?, words.next().unwrap_or(""));
    if !step.contains(text) {
        return None;
    }
    if skip > 0 {
        fs::write(control, format!("{action} {} {text}", skip - 1)).ok()?;
        return None;
    }
    fs::write(control, step).and_then(|()| fs::rename(control, hit)).ok()?;
    Some(action.into())
}

/// Unlike an abort, this leaves no core dump.
#[allow(unsafe_code)]
fn kill_self() {
    // SAFETY: the call touches none of our memory.
    unsafe { libc::raise(libc::SIGKILL) };
}
