//! The flags of `record` for its mirrors.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::target::{key_in, parse_url};
use crate::error::{Error, Result};
use crate::net::{BaseUrl, ClientOptions};
use crate::record::{Mirror, Mirroring, Remote};
use crate::replay::TargetOptions;
use crate::units::{parse_bytes, parse_positive_duration, parse_share};

#[derive(clap::Args)]
#[command(next_help_heading = "Mirrors")]
pub struct MirrorArgs {
    /// Copy requests to this server too, measure its replies and discard them; repeatable
    #[arg(
        long,
        value_name = "NAME=URL",
        value_delimiter = ',',
        requires = "mirror_out"
    )]
    mirror: Vec<String>,
    /// The folder, or s3://bucket/prefix, that gets a folder for each mirror
    #[arg(long, value_name = "DIR", requires = "mirror")]
    mirror_out: Option<PathBuf>,
    /// Mirror this share of the recorded conversations, each whole
    #[arg(long, value_name = "SHARE", value_parser = parse_share, default_value = "100%")]
    mirror_share: f64,
    /// The model that a mirror is asked for [default: the client's]
    #[arg(long, value_name = "NAME=MODEL", value_delimiter = ',')]
    mirror_model: Vec<String>,
    /// The variable that holds a mirror's own key [default: it gets none]
    #[arg(long, value_name = "NAME=VARIABLE", value_delimiter = ',')]
    mirror_key_env: Vec<String>,
    /// Also trust this CA (PEM) for the mirrors
    #[arg(long, value_name = "FILE")]
    mirror_ca: Option<PathBuf>,
    /// A mirror with this many requests open is spared further ones, which are counted
    #[arg(
        long,
        value_name = "N",
        value_parser = clap::value_parser!(u16).range(1..),
        default_value = "256"
    )]
    mirror_max_open: u16,
    /// The memory that one mirror's waiting bodies and rows may take
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes, default_value = "128MiB")]
    mirror_memory: u64,
    /// A copy that has not ended after this long counts as a failure
    #[arg(
        long,
        value_name = "DURATION",
        value_parser = parse_positive_duration,
        default_value = "10m"
    )]
    mirror_timeout: Duration,
}

/// Splits `NAME=VALUE`. No message repeats a value, which may hold a key.
fn named<'a>(flag: &str, text: &'a str) -> Result<(&'a str, &'a str)> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
    let pair = text.split_once('=');
    pair.filter(|(name, value)| !name.is_empty() && name.chars().all(is_plain) && !value.is_empty())
        .ok_or_else(|| {
            Error::input(format!(
                "{flag}: expected a mirror's name, = and a value, as in candidate=…. A name has \
                 only letters, digits, - and _"
            ))
        })
}

impl MirrorArgs {
    pub fn has_mirrors(&self) -> bool {
        !self.mirror.is_empty()
    }

    /// The value that one of the flags `NAME=VALUE` has for a mirror.
    fn value_for<'a>(
        &self,
        name: &str,
        flag: &str,
        given: &'a [String],
    ) -> Result<Option<&'a str>> {
        let mut found = None;
        for text in given {
            let (own, value) = named(flag, text)?;
            let is_known = |mirror: &String| mirror.split('=').next() == Some(own);
            if !self.mirror.iter().any(is_known) {
                return Err(Error::input(format!(
                    "{flag}: no mirror is named {own}. Use a name that --mirror gives"
                )));
            }
            found = found.or((own == name).then_some(value));
        }
        Ok(found)
    }

    fn target(&self, name: &str, url: BaseUrl) -> Result<TargetOptions> {
        let ca = self.mirror_ca.as_deref().filter(|_| url.tls);
        let variable = self.value_for(name, "--mirror-key-env", &self.mirror_key_env)?;
        let unset = || {
            Error::input(format!(
                "--mirror-key-env names a variable for {name} that is not set. Give the name of \
                 one that holds the key"
            ))
        };
        let key = variable.map(|variable| key_in(variable)?.ok_or_else(unset));
        let model = self.value_for(name, "--mirror-model", &self.mirror_model)?;
        Ok(TargetOptions {
            api_key: key.transpose()?,
            model: model.map(String::from),
            timeout: self.mirror_timeout,
            ..TargetOptions::new(ClientOptions::new(url, ca, None)?)
        })
    }

    /// `destination` takes a mirror's folder and its name, and gives its local folder and where that
    /// is uploaded to.
    pub fn options(
        &self,
        upstream: &BaseUrl,
        recording: &Path,
        destination: impl Fn(&Path, &str) -> Result<(PathBuf, Option<Remote>)>,
    ) -> Result<Option<Mirroring>> {
        let Some(folder) = &self.mirror_out else {
            return Ok(None);
        };
        let mut mirrors: Vec<Mirror> = Vec::new();
        for text in &self.mirror {
            let (name, url) = named("--mirror", text)?;
            let url = parse_url("--mirror", url)?.without_api_path();
            let own_folder = folder.join(name);
            let whole = |path: &Path| std::path::absolute(path).unwrap_or(path.into());
            let fault = if url.is_same_as(&upstream.clone().without_api_path()) {
                "it is the upstream, whose users would get twice the load. Give a server that \
                 faces no user"
            } else if mirrors.iter().any(|other| other.name == name) {
                "two mirrors have this name. Give each its own"
            } else if whole(&own_folder).starts_with(whole(recording)) {
                "its folder is within --out, where its rows would count as traffic. Give another \
                 --mirror-out"
            } else {
                let (out, remote) = destination(&own_folder, name)?;
                mirrors.push(Mirror {
                    name: name.into(),
                    target: self.target(name, url)?,
                    out,
                    remote,
                });
                continue;
            };
            return Err(Error::input(format!("--mirror {name}: {fault}")));
        }
        Ok(Some(Mirroring {
            mirrors,
            share: self.mirror_share,
            most_open: self.mirror_max_open.into(),
            memory: self.mirror_memory as usize,
        }))
    }
}
