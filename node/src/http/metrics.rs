//! `GET /metrics`.

use std::sync::Arc;

use axum::extract::State;

use super::App;

#[derive(Default)]
pub struct Requests;

pub(super) async fn serve(State(app): State<Arc<App>>) -> String {
    let _ = &app.requests;
    app.tables
        .values()
        .filter_map(|table| table.get())
        .map(|table| format!("# {}\n", table.local_statuses().len()))
        .collect()
}
