use embank_api::DEFAULT_PORT;
use k8s_openapi::api::core::v1::{Service, ServicePort, ServiceSpec};

use super::pod::PORT_NAME;
use crate::table::{PodSet, Table};

/// Where clients first connect: any pod of the set that is ready.
pub fn service(table: &Table, set: &PodSet) -> Service {
    let spec = ServiceSpec { selector: Some(table.set_selector(set)), ..spec(table) };
    Service { metadata: table.child(table.name()), spec: Some(spec), ..Default::default() }
}

/// Gives each pod an address, also before it is ready, so that a restart is a retry and not a
/// failed look-up that resolvers cache.
pub fn headless_service(table: &Table) -> Service {
    let spec = ServiceSpec {
        cluster_ip: Some("None".into()),
        publish_not_ready_addresses: Some(true),
        ..spec(table)
    };
    Service { metadata: table.child(table.headless_service_name()), spec: Some(spec), ..Default::default() }
}

fn spec(table: &Table) -> ServiceSpec {
    let port = ServicePort { name: Some(PORT_NAME.into()), port: DEFAULT_PORT.into(), ..Default::default() };
    ServiceSpec { selector: Some(table.selector()), ports: Some(vec![port]), ..Default::default() }
}
