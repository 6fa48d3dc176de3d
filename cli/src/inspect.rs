//! `embank inspect`.

#[derive(clap::Args)]
pub struct Inspect {}

impl Inspect {
    pub async fn run(self) -> embank_api::Result<()> {
        todo!()
    }
}
