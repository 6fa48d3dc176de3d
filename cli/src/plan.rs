//! `embank plan`.

#[derive(clap::Args)]
pub struct Plan {}

impl Plan {
    pub async fn run(self) -> embank_api::Result<()> {
        todo!()
    }
}
