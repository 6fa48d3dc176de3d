//! Bearer tokens.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, header};
use axum::middleware::Next;
use embank_api::{Code, Result, ensure};
use subtle::ConstantTimeEq;

use super::{App, Reply};

/// Each token may do what those after it may. With none, anyone may do anything.
#[derive(Clone, Default)]
pub struct Tokens {
    pub admin: Option<String>,
    pub write: Option<String>,
    pub read: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(super) enum Role {
    Read,
    Write,
    Admin,
}

impl Tokens {
    fn by_role(&self) -> impl Iterator<Item = (Role, &str)> {
        let all = [(Role::Admin, &self.admin), (Role::Write, &self.write), (Role::Read, &self.read)];
        all.into_iter().filter_map(|(role, token)| Some((role, token.as_deref()?.trim())))
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let usable = |token: &str| !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(
            self.by_role().all(|(_, token)| usable(token)),
            InvalidConfig,
            "a token is empty, or not printable ASCII"
        );
        let has_admin = self.admin.is_some() || self.by_role().next().is_none();
        ensure!(has_admin, InvalidConfig, "a read or write token needs EMBANK_TOKEN beside it");
        Ok(())
    }

    fn check(&self, headers: &HeaderMap, needed: Role) -> Result<()> {
        if self.admin.is_none() {
            // Loopback keeps out other machines, but not a web page in the user's own browser.
            ensure!(!headers.contains_key(header::ORIGIN), Forbidden, "requests from web pages need a token");
            return Ok(());
        }
        let credentials =
            headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let offered = credentials
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .map_or("", |found| found.1.trim());
        let held = self.by_role().find(|(_, token)| token.as_bytes().ct_eq(offered.as_bytes()).into());
        let (role, _) =
            held.ok_or_else(|| Code::Unauthorized.error("the bearer token is missing or wrong"))?;
        ensure!(role >= needed, Forbidden, "this needs the {} token", format!("{needed:?}").to_lowercase());
        Ok(())
    }
}

pub(super) async fn require(
    State((app, role)): State<(Arc<App>, Role)>,
    request: Request,
    next: Next,
) -> Reply {
    app.tokens.check(request.headers(), role)?;
    Ok(next.run(request).await)
}
