//! Turns a client's request into the copy that a mirror gets.

use heck::ToSnakeCase;
use std::collections::BTreeMap;

use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value};

use crate::keyword::keywords;
use crate::trace::Api;
use crate::trace::request_fields::{FieldId, Treatment};

keywords! {
    /// Why a request may not go to a mirror.
    Unmirrorable, "reason" {
        /// It would store state on the server, or needs state that only production has.
        State = "state",
        /// It would have the server run a tool.
        ServerTool = "server_tool",
        /// It is not JSON, so nothing can be taken out of it.
        NotJson = "not_json",
    }
}

const FIELDS_OF_STATE: [&str; 9] = [
    "store",
    "background",
    "previous_response_id",
    "conversation",
    "container",
    "session_params",
    "kv_transfer_params",
    "ec_transfer_params",
    "disaggregated_params",
];
const FIELDS_OF_SERVER_TOOLS: [&str; 7] = [
    "vector_store_ids",
    "enable_search",
    "mcp_servers",
    "web_search_options",
    "search_parameters",
    "plugins",
    "data_sources",
];
/// The types of tool that the client runs. Anthropic's have a date after these names. Any other
/// type may be the server's.
const CLIENT_TOOLS: [&str; 10] = [
    "function",
    "custom",
    "namespace",
    "local_shell",
    "apply_patch",
    "bash",
    "text_editor",
    "computer",
    "computer_use_preview",
    "memory",
];
/// Gateways take credentials, and the address of the real server, in the body too. A field is left
/// out if one of the words in its name is among these.
const WORDS_OF_CREDENTIALS: [&str; 20] = [
    "key",
    "apikey",
    "secret",
    "password",
    "credential",
    "credentials",
    "auth",
    "authorization",
    "bearer",
    "jwt",
    "cookie",
    "cookies",
    "header",
    "headers",
    "metadata",
    "url",
    "base",
    "fallbacks",
    "proxy",
    "token",
];

type Fields<'a> = BTreeMap<String, &'a RawValue>;

/// The known fields that hold a gateway's settings, and no prompt.
const FIELDS_OF_SETTINGS: [&str; 3] = ["extra_body", "provider", "model_info"];

fn may_be_a_credential(name: &str, value: &RawValue) -> bool {
    // Options such as `stop_token_ids` have one of the words, and are known to be none.
    let is_known_option = FieldId::named(name).is_some_and(|own| own.treatment != Treatment::Free);
    let is_a_flag_or_number = !value.get().starts_with(['"', '{', '[']);
    let name = name.to_snake_case();
    let has_a_word = (name.split('_')).any(|word| WORDS_OF_CREDENTIALS.contains(&word));
    let is_of_a_gateway = ["user_config", "extra_query"].contains(&name.as_str());
    let is_harmless = is_known_option || is_a_flag_or_number || name == "prompt_cache_key";
    !is_harmless && (has_a_word || is_of_a_gateway)
}

/// A field's value without the credentials that are nested in it. `None` if it has none.
fn without_credentials(name: &str, value: &RawValue, depth: usize) -> Option<Box<RawValue>> {
    const DEEPEST: usize = 8;
    if FieldId::named(name).is_some() && !FIELDS_OF_SETTINGS.contains(&name) {
        return None;
    }
    let fields: Fields = serde_json::from_str(value.get()).ok()?;
    let mut kept = BTreeMap::new();
    let mut has_changed = false;
    for (name, value) in fields {
        if depth == DEEPEST || may_be_a_credential(&name, value) {
            has_changed = true;
            continue;
        }
        let cleaned = without_credentials(&name, value, depth + 1);
        has_changed |= cleaned.is_some();
        kept.insert(name, cleaned.unwrap_or_else(|| value.to_owned()));
    }
    has_changed.then(|| raw(kept))
}

fn is_run_by_the_client(tool: &Value) -> bool {
    let Some(kind) = tool.get("type").and_then(Value::as_str) else {
        // Google's own tools have neither, as in `{"googleSearch": {}}`.
        return tool.get("name").or(tool.get("function")).is_some();
    };
    let undated = kind.trim_end_matches(|c: char| c.is_ascii_digit() || c == '_');
    let mut inner_tools = tool["tools"].as_array().into_iter().flatten();
    CLIENT_TOOLS.contains(&undated) && inner_tools.all(is_run_by_the_client)
}

/// The fields of a body without its credentials.
fn harmless_fields(body: &[u8]) -> Result<Fields<'_>, Unmirrorable> {
    let mut fields: Fields = serde_json::from_slice(body).map_err(|_| Unmirrorable::NotJson)?;
    let is_set = |name: &&str| {
        let value = fields.get(*name).map(|value| value.get());
        value.is_some_and(|value| !["null", "false", "[]", "\"\""].contains(&value))
    };
    if FIELDS_OF_STATE.iter().any(is_set) {
        return Err(Unmirrorable::State);
    }
    let tools = fields.get("tools").map_or("[]", |tools| tools.get());
    let tools: Vec<Value> = serde_json::from_str(tools).unwrap_or_default();
    if FIELDS_OF_SERVER_TOOLS.iter().any(is_set) || !tools.iter().all(is_run_by_the_client) {
        return Err(Unmirrorable::ServerTool);
    }
    fields.retain(|name, value| !may_be_a_credential(name, value));
    Ok(fields)
}

/// A request that may go to a mirror. Its prompt and its options are the client's, byte for byte.
pub struct Copy<'a> {
    fields: Fields<'a>,
    /// Fields that replace the client's.
    changed: BTreeMap<String, Box<RawValue>>,
    /// The client did not ask for a stream, and the copy does, so that its tokens have times.
    pub is_made_to_stream: bool,
}

fn raw(value: impl serde::Serialize) -> Box<RawValue> {
    to_raw_value(&value).expect("it is plain data")
}

impl<'a> Copy<'a> {
    pub fn of(api: Api, streams: bool, body: &'a [u8]) -> Result<Self, Unmirrorable> {
        let fields = harmless_fields(body)?;
        // This API stores a reply unless it is told not to.
        if api == Api::Responses
            && fields
                .get("store")
                .is_none_or(|store| store.get() != "false")
        {
            return Err(Unmirrorable::State);
        }
        if let Some(inner) = fields
            .get("extra_body")
            .filter(|own| own.get().starts_with('{'))
        {
            harmless_fields(inner.get().as_bytes())?;
        }
        let mut changed = BTreeMap::new();
        for (name, value) in &fields {
            changed.extend(without_credentials(name, value, 0).map(|own| (name.clone(), own)));
        }
        let has_a_flag =
            api.has_messages() || matches!(api, Api::Completions | Api::OllamaGenerate);
        let is_made_to_stream = has_a_flag && !streams && !fields.contains_key("best_of");
        if is_made_to_stream {
            changed.insert("stream".into(), raw(true));
        }
        if matches!(api, Api::Chat | Api::Completions) && (streams || is_made_to_stream) {
            let options = fields.get("stream_options").map_or("{}", |own| own.get());
            let mut options: Map<String, Value> = serde_json::from_str(options).unwrap_or_default();
            options.insert("include_usage".into(), true.into());
            changed.insert("stream_options".into(), raw(options));
        }
        Ok(Self {
            fields,
            changed,
            is_made_to_stream,
        })
    }

    /// The body for a mirror, which may know the model under another name.
    pub fn body(&self, model: Option<&str>) -> Vec<u8> {
        let model = model.map(raw);
        let mut fields: BTreeMap<&str, &RawValue> = (self
            .fields
            .iter()
            .map(|(name, value)| (name.as_str(), *value)))
        .collect();
        fields.extend(
            self.changed
                .iter()
                .map(|(name, value)| (name.as_str(), &**value)),
        );
        fields.extend(model.as_deref().map(|model| ("model", model)));
        serde_json::to_vec(&fields).expect("it is plain data")
    }
}

/// The usual path of a request. What a gateway has put before it may be a tenant or a key.
pub fn path(api: Api, client_path: &str) -> String {
    let last = (client_path.trim_end_matches('/').rsplit('/').next()).unwrap_or_default();
    match api {
        Api::Chat => "/v1/chat/completions".into(),
        Api::OllamaChat | Api::OllamaGenerate | Api::OllamaEmbed => format!("/api/{last}"),
        Api::TgiGenerate | Api::SglangGenerate => format!("/{last}"),
        Api::TritonGenerate => {
            let after = client_path.split("/v2/models/").nth(1).unwrap_or_default();
            let model = after.split('/').next().unwrap_or_default();
            format!("/v2/models/{}/{last}", model.trim_start_matches(['.', '%']))
        }
        _ => format!("/v1/{last}"),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn copy(api: Api, body: &Value) -> Result<Value, Unmirrorable> {
        let bytes = body.to_string().into_bytes();
        let copy = Copy::of(api, body["stream"] == true, &bytes)?;
        Ok(serde_json::from_slice(&copy.body(Some("own"))).unwrap())
    }

    #[test]
    fn a_copy_streams_under_its_own_model_and_has_options_but_no_credentials() {
        let body = json!({
            "model": "theirs", "messages": [], "stop_token_ids": [1], "dry_base": 2, "new_option": 3,
            "api_key": "a", "api_base": "b", "extra_headers": {}, "aws_session_token": "c",
            "vertex_credentials": "d", "metadata": {}, "apiKey": "e", "max_tokens": 5,
            "extra_body": {"top_k": 4, "azure_ad_token": "f", "extra_body": {"api_key": "g"}},
            "accessToken": "h", "litellm_params": {"api_key": "i"}, "provider": {"apiBase": "j"},
            "token_healing": true, "sampling_params": {"stop_token_ids": [2]},
        });
        let expected = json!({
            "model": "own", "messages": [], "stop_token_ids": [1], "dry_base": 2, "new_option": 3,
            "max_tokens": 5, "extra_body": {"top_k": 4, "extra_body": {}},
            "litellm_params": {}, "provider": {},
            "token_healing": true, "sampling_params": {"stop_token_ids": [2]},
            "stream": true, "stream_options": {"include_usage": true},
        });
        assert_eq!(copy(Api::Chat, &body), Ok(expected));
    }

    #[test]
    fn state_and_the_servers_own_tools_are_refused() {
        use Unmirrorable::{ServerTool, State};
        let with_tool = |kind| json!({"store": false, "tools": [{"type": kind}]});
        let cases = [
            (Api::Chat, json!({"store": true}), Some(State)),
            (Api::Chat, json!({"store": false, "tools": null}), None),
            (
                Api::Chat,
                json!({"extra_body": {"store": true}}),
                Some(State),
            ),
            (
                Api::Chat,
                json!({"web_search_options": {}}),
                Some(ServerTool),
            ),
            (
                Api::Chat,
                json!({"tools": [{"googleSearch": {}}]}),
                Some(ServerTool),
            ),
            (Api::Responses, json!({}), Some(State)),
            (
                Api::Responses,
                json!({"store": false, "previous_response_id": "r"}),
                Some(State),
            ),
            (Api::Responses, with_tool("function"), None),
            (Api::Responses, with_tool("mcp"), Some(ServerTool)),
            (
                Api::Responses,
                with_tool("next_years_tool"),
                Some(ServerTool),
            ),
            (Api::Messages, with_tool("bash_20250124"), None),
            (
                Api::Messages,
                with_tool("web_search_20250305"),
                Some(ServerTool),
            ),
            (Api::Messages, json!({"tools": [{"name": "own"}]}), None),
        ];
        for (api, body, refusal) in cases {
            assert_eq!(copy(api, &body).err(), refusal, "{body}");
        }
    }

    #[test]
    fn a_path_loses_what_a_gateway_put_before_it() {
        assert_eq!(
            path(Api::Messages, "/tenant/sk-1/v1/messages"),
            "/v1/messages"
        );
        assert_eq!(
            path(Api::TritonGenerate, "/x/v2/models/m/generate"),
            "/v2/models/m/generate"
        );
    }
}
