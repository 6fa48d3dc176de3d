//! Bearer tokens.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, header};
use axum::middleware::Next;
use embank_api::{Code, Result, ensure};
use parking_lot::RwLock;
use subtle::ConstantTimeEq;
use tokio::task::JoinSet;

use super::reload::Files;
use super::{App, Reply};

/// Each token may do what those after it may. With none, anyone may do anything.
#[derive(Clone, Default)]
pub struct Tokens {
    pub admin: Option<String>,
    pub write: Option<String>,
    pub read: Option<String>,
    /// Holds a further token of each role, in files that may change while the node runs.
    pub folder: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(super) enum Role {
    Read,
    Write,
    Admin,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// Highest first, in case two share a token.
const ROLES: [Role; 3] = [Role::Admin, Role::Write, Role::Read];

type Grants = Vec<(Role, Vec<u8>)>;

fn grants(tokens: [Option<Vec<u8>>; 3]) -> Result<Grants> {
    let given = ROLES.into_iter().zip(tokens).filter_map(|(role, token)| Some((role, token?)));
    let checked = given.map(|(role, token)| {
        let token = token.trim_ascii();
        let usable = !token.is_empty() && token.iter().all(u8::is_ascii_graphic);
        ensure!(usable, InvalidConfig, "the {role} token is empty, or not printable ASCII");
        Ok((role, token.to_vec()))
    });
    checked.collect()
}

pub struct Access {
    fixed: Grants,
    renewable: Arc<RwLock<Grants>>,
}

impl Access {
    pub async fn load(tokens: Tokens, reloads: &mut JoinSet<()>) -> Result<Self> {
        let Tokens { admin, write, read, folder } = tokens;
        let has_admin = admin.is_some() || (write.is_none() && read.is_none() && folder.is_none());
        ensure!(has_admin, InvalidConfig, "any other token needs EMBANK_TOKEN beside it");
        let fixed = grants([admin, write, read].map(|token| token.map(String::into_bytes)))?;
        let renewable = Arc::<RwLock<Grants>>::default();
        if let Some(folder) = folder {
            let files = Files(ROLES.map(|role| folder.join(format!("{role}Token"))));
            let contents = files.read().await?;
            let live = renewable.clone();
            let take =
                move |contents: [Vec<u8>; 3]| grants(contents.map(Some)).map(|new| *live.write() = new);
            take(contents.clone())?;
            reloads
                .spawn(files.follow("tokens", contents, move |contents| std::future::ready(take(contents))));
        }
        Ok(Self { fixed, renewable })
    }

    fn check(&self, headers: &HeaderMap, needed: Role) -> Result<()> {
        if self.fixed.is_empty() {
            // Loopback keeps out other machines, but not a web page in the user's own browser.
            ensure!(!headers.contains_key(header::ORIGIN), Forbidden, "requests from web pages need a token");
            return Ok(());
        }
        let credentials =
            headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let offered = credentials
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .map_or("", |found| found.1.trim());
        let renewable = self.renewable.read();
        let mut grants = self.fixed.iter().chain(renewable.iter());
        let held = grants.find(|(_, token)| token.ct_eq(offered.as_bytes()).into());
        let (role, _) =
            held.ok_or_else(|| Code::Unauthorized.error("the bearer token is missing or wrong"))?;
        ensure!(*role >= needed, Forbidden, "this needs the {needed} token");
        Ok(())
    }
}

pub(super) async fn require(
    State((app, role)): State<(Arc<App>, Role)>,
    request: Request,
    next: Next,
) -> Reply {
    app.access.check(request.headers(), role)?;
    Ok(next.run(request).await)
}
