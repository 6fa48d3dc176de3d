//! The operator's own port. Only it can tell Prometheus of a table whose pods don't run.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use embank_api::{Code, Context, Result};
use kube::ResourceExt;
use kube::runtime::reflector::Store;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

use crate::crd::EmbeddingTable;

/// Set once this replica leads, and has listed them.
pub type Tables = Arc<OnceLock<Store<EmbeddingTable>>>;

/// The metrics take no token and name every table, so they are served only when asked for.
pub async fn serve(address: SocketAddr, tables: Option<Tables>) -> Result<()> {
    let mut router = Router::new().route("/healthz", get(async || "ok"));
    if let Some(tables) = tables {
        let headers = [(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")];
        router = router.route("/metrics", get(async move || (headers, render(tables.get()))));
    }
    let place = format!("listening on {address}");
    let socket = tokio::net::TcpListener::bind(address).await.or_code(Code::InvalidConfig, &place)?;
    axum::serve(socket, router).await.or_code(Code::Internal, place)
}

fn render(tables: Option<&Store<EmbeddingTable>>) -> String {
    let conditions = Family::<[(&str, String); 3], Gauge>::default();
    for table in tables.into_iter().flat_map(Store::state) {
        for condition in table.status.iter().flat_map(|status| &status.conditions) {
            let labels = [
                ("namespace", table.namespace().unwrap_or_default()),
                ("embank_table", table.name_any()),
                ("type", condition.type_.clone()),
            ];
            conditions.get_or_create(&labels).set((condition.status == "True").into());
        }
    }
    let mut registry = Registry::with_prefix("embank");
    registry.register(
        "operator_leading",
        "Whether this replica does the work",
        ConstGauge::new(i64::from(tables.is_some())),
    );
    registry.register("table_condition", "Whether a condition of a table is true", conditions);
    let mut text = String::new();
    encode(&mut text, &registry).expect("a string takes any text");
    text
}
