use std::fmt::Display;
use std::io::{ErrorKind, Write};

use embank_api::{Code, Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Unlike `println!`, this doesn't panic when a reader such as `head` has seen enough.
pub fn print(text: impl Display) -> Result<()> {
    match writeln!(std::io::stdout(), "{text}") {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.or_code(Code::Unavailable, "writing the output"),
    }
}

/// Unlike `eprintln!`, this doesn't panic when the terminal has gone.
pub fn warn(text: impl Display) {
    let _ = writeln!(std::io::stderr(), "embank: {text}");
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(serde_json::to_string_pretty(value).or_code(Code::Internal, "writing JSON")?)
}

pub fn columns<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = comfy_table::Table::new();
    table.load_preset(comfy_table::presets::NOTHING).set_header(header).add_rows(rows);
    table.column_iter_mut().for_each(|column| {
        column.set_padding((0, 2));
    });
    table.trim_fmt()
}

pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

pub fn mebibytes(bytes: u64) -> String {
    format!("{:.1}", bytes as f64 / f64::from(1 << 20))
}

/// A bar of rows on standard error, if that is a terminal. It goes when it is dropped.
pub fn progress(doing: &'static str, rows: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {human_pos}/{human_len} rows, {eta} left");
    let bar = ProgressBar::new(rows).with_style(style.expect("the template is valid"));
    bar.with_message(doing).with_finish(ProgressFinish::AndClear)
}
