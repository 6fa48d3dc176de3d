//! The routes that read and write rows.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{HeaderValue, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use embank_api::checkpoint::CheckpointId;
use embank_api::request::{Bags, Lookup, Missing, Write, WriteKind};
use embank_api::wire::{JSON, MAX_BODY_BYTES, Message, SAFETENSORS, VERSION_HEADER, json, tensors};
use embank_api::{Code, Result, ensure, pages};
use embank_client::route;
use futures::{StreamExt, stream};
use tokio::task::block_in_place;

use super::budget::Counted;
use super::readable::Readable;
use super::{App, Reply, Target, epoch_header};

/// JSON beyond this takes long enough to hold up the other requests of a thread.
const LARGE_JSON_BYTES: usize = 64 << 10;
/// For sorting a row, and for its id in the journal.
const IMPORT_ROW_EXTRA_BYTES: usize = 40;
const PIECE_BYTES: usize = 512 << 10;

#[derive(Clone, Copy, PartialEq)]
enum Format {
    Json,
    Safetensors,
}

struct Payload {
    format: Format,
    body: Counted<Vec<u8>>,
    _decoded: Counted<()>,
}

impl Payload {
    async fn read(app: &App, request: Request) -> Result<Self> {
        let content_type =
            request.headers().get(header::CONTENT_TYPE).map(|value| value.to_str().unwrap_or("?"));
        let essence =
            content_type.unwrap_or(JSON).split(';').next().unwrap_or_default().trim().to_ascii_lowercase();
        let format = match essence.as_str() {
            SAFETENSORS => Format::Safetensors,
            // What `curl -d` sends unless told otherwise.
            JSON | "application/x-www-form-urlencoded" => Format::Json,
            _ => {
                return Err(
                    Code::UnsupportedMediaType.error(format!("the body must be {JSON} or {SAFETENSORS}"))
                );
            }
        };
        let body = app.budget.read(request.into_body(), MAX_BODY_BYTES).await?;
        // In JSON, two characters can stand for a number of eight bytes.
        let text = if format == Format::Json { &body.contents[..] } else { &[] };
        let bytes = size_of::<i64>()
            * aside_if_large(text.len(), || text.iter().filter(|&&byte| byte == b',').count());
        ensure!(
            bytes <= MAX_BODY_BYTES,
            TooLarge,
            "the body has over {} numbers; send fewer, or use safetensors",
            MAX_BODY_BYTES / size_of::<i64>()
        );
        Ok(Self { format, body, _decoded: app.budget.count(bytes, || ())? })
    }

    fn decode(&self) -> Result<Message<'_>> {
        let body = &self.body.contents;
        match self.format {
            Format::Safetensors => tensors::decode(body),
            Format::Json => aside_if_large(body.len(), || json::decode(body)),
        }
    }

    /// A body with no fields, in the request's format.
    fn acknowledge(&self, epoch: u64) -> Response {
        let (content_type, body) = match self.format {
            Format::Json => (JSON, b"{}".to_vec()),
            Format::Safetensors => (SAFETENSORS, tensors::encode(&Message::default(), 0).to_vec()),
        };
        (epoch_header(epoch), [(header::CONTENT_TYPE, content_type)], body).into_response()
    }
}

fn aside_if_large<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    if bytes > LARGE_JSON_BYTES { block_in_place(work) } else { work() }
}

fn check_reply_fits(bytes: usize) -> Result<()> {
    ensure!(
        bytes <= MAX_BODY_BYTES,
        TooLarge,
        "the reply would have {bytes} bytes, over 256 MiB; ask for fewer rows"
    );
    Ok(())
}

/// Counts the parts that a request is split into. A bag has a row in each shard that it touches.
fn count_parts(
    app: &App,
    shards: usize,
    ids: &[i64],
    bags: Option<&Bags>,
    dimension: usize,
) -> Result<Counted<()>> {
    let rows = bags.map_or(ids.len(), |bags| ids.len().min(bags.offsets.len() * shards));
    let bytes = if shards > 1 { size_of_val(ids) + rows * dimension * size_of::<f32>() } else { 0 };
    ensure!(
        bytes <= MAX_BODY_BYTES,
        TooLarge,
        "split among the shards, this would be {bytes} bytes, over 256 MiB"
    );
    app.budget.count(bytes, || ())
}

fn version_header(version: Option<CheckpointId>) -> Option<[(&'static str, String); 1]> {
    version.map(|id| [(VERSION_HEADER, id.to_string())])
}

pub(super) async fn lookup(State(app): State<Arc<App>>, mut table: Readable, request: Request) -> Reply {
    let payload = Payload::read(&app, request).await?;
    let lookup = payload.decode()?.into_lookup()?;
    let (rows, dimension) = (lookup.result_rows(), table.dimension());
    let head = tensors::values_header(rows, dimension);
    let bytes = head.len() + rows * dimension * size_of::<f32>();
    check_reply_fits(bytes)?;
    let (shards, epoch_header) = (table.shards()?, epoch_header(table.epoch()));

    // Once a reply has begun its status can't change, so only a lookup that can't be refused streams.
    let streams =
        payload.format == Format::Safetensors && lookup.bags.is_none() && lookup.missing != Missing::Error;
    if streams && bytes > 2 * PIECE_BYTES && table.prepare_for_pieces() {
        let whole =
            app.budget.count(size_of_val(&lookup.ids[..]) + 2 * PIECE_BYTES, || lookup.ids.to_vec())?;
        let (version, body) = stream_rows(table, whole, lookup.missing, head).await?;
        let headers = [
            (header::CONTENT_TYPE, HeaderValue::from_static(SAFETENSORS)),
            (header::CONTENT_LENGTH, bytes.into()),
        ];
        return Ok((epoch_header, version_header(version), headers, body).into_response());
    }

    let _parts = count_parts(&app, shards, &lookup.ids, lookup.bags.as_ref(), dimension)?;
    // The header and the numbers share one buffer, which goes to the socket as it is.
    let mut reply = app.budget.count(bytes, || pages::zeros(bytes / size_of::<f32>()))?;
    let (reply_head, values) = reply.contents.split_at_mut(head.len() / size_of::<f32>());
    bytemuck::cast_slice_mut(reply_head).copy_from_slice(&head);
    let version = table.lookup(&lookup, values).await?;
    let (content_type, body): (_, Body) = match payload.format {
        Format::Safetensors => (SAFETENSORS, reply.into()),
        Format::Json => {
            // A float32 takes at most 16 characters and a comma.
            let mut text = app.budget.count(MAX_BODY_BYTES.min(values.len() * 17), Vec::new)?;
            text.contents = aside_if_large(bytes, || json::encode_values(values, dimension))?;
            (JSON, text.into())
        }
    };
    Ok((epoch_header, version_header(version), [(header::CONTENT_TYPE, content_type)], body).into_response())
}

/// Looks up a piece at a time, so that the client reads one while the next is made, and each goes
/// to the socket from the CPU's cache. A failure after the first piece breaks the connection.
async fn stream_rows(
    table: Readable,
    ids: Counted<Vec<i64>>,
    missing: Missing,
    head: Vec<u8>,
) -> Result<(Option<CheckpointId>, Body)> {
    let (dimension, count) = (table.dimension(), ids.contents.len());
    let piece_rows = PIECE_BYTES / (dimension * size_of::<f32>());
    let shared = Arc::new((table, ids));
    let mut pieces = stream::iter((0..count).step_by(piece_rows)).then(move |start| {
        let shared = shared.clone();
        Box::pin(async move {
            let (table, ids) = &*shared;
            let lookup =
                Lookup { missing, ..Lookup::of(&ids.contents[start..count.min(start + piece_rows)]) };
            let mut values = vec![0.0; lookup.ids.len() * dimension];
            let version = table.lookup(&lookup, &mut values).await?;
            Ok::<_, embank_api::Error>((version, Bytes::from_owner(Floats(values))))
        })
    });
    let (version, first) = pieces.next().await.transpose()?.unwrap_or_default();
    let rest = pieces.map(|piece| piece.map(|(_, bytes)| bytes));
    Ok((version, Body::from_stream(stream::iter([Ok(head.into()), Ok(first)]).chain(rest))))
}

struct Floats(Vec<f32>);

impl AsRef<[u8]> for Floats {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

/// An import is made into stored rows all at once, optimiser state included.
fn count_imported(app: &App, target: &Target, rows: usize) -> Result<Counted<()>> {
    let row_bytes = target.table.spec().layout().row_bytes();
    let is_stored_as_sent = row_bytes == target.table.dimension() * size_of::<f32>();
    let bytes = rows * (IMPORT_ROW_EXTRA_BYTES + if is_stored_as_sent { 0 } else { row_bytes });
    ensure!(bytes <= MAX_BODY_BYTES, TooLarge, "stored, the import would be {bytes} bytes, over 256 MiB");
    app.budget.count(bytes, || ())
}

pub(super) async fn write(
    kind: WriteKind,
    State(app): State<Arc<App>>,
    target: Target,
    request: Request,
) -> Reply {
    let payload = Payload::read(&app, request).await?;
    let dimension = target.table.dimension();
    let write = payload.decode()?.into_write(kind, dimension)?;
    let places = target.table.places(target.shard)?;
    let _parts = match &write {
        Write::Update(update) => {
            count_parts(&app, places.len(), &update.ids, update.bags.as_ref(), dimension)?
        }
        Write::Import(import) => {
            count_parts(&app, places.len(), &import.ids, None, dimension + import.state_len())?
        }
        Write::Put { ids, .. } => count_parts(&app, places.len(), ids, None, dimension)?,
        Write::Delete { ids } => count_parts(&app, places.len(), ids, None, 0)?,
    };
    let _stored =
        count_imported(&app, &target, if kind == WriteKind::Import { write.ids().len() } else { 0 })?;
    route::write(places, dimension, &write, target.guards()).await?;
    Ok(payload.acknowledge(target.epoch))
}

pub(super) async fn prefetch(State(app): State<Arc<App>>, table: Readable, request: Request) -> Reply {
    let payload = Payload::read(&app, request).await?;
    table.prefetch(&payload.decode()?.into_prefetch()?).await?;
    Ok(payload.acknowledge(table.epoch()))
}
