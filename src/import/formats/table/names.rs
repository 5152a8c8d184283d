//! What public traces and people's own tables call their columns.

use crate::import::rows::Meaning;

/// Each meaning, and the names that files give it, in order of preference. Names are compared in
/// lower case and without punctuation. A meaning's own name in `--column` comes after these.
pub const KNOWN: &[(Meaning, &[&str])] = &[
    (
        Meaning::Time,
        &[
            "arrival",
            "arrivaltime",
            "arrivedat",
            "starttime",
            "requesttime",
            "startedat",
            "requeststarttime",
            "timestamp",
            "createdat",
            "created",
            "datetime",
            "start",
            "time",
            "ts",
            "t",
            "date",
        ],
    ),
    (
        Meaning::Input,
        &[
            "inputtokens",
            "prompttokens",
            "contexttokens",
            "requesttokens",
            "inputlength",
            "promptlength",
            "inputlen",
            "promptlen",
            "numprefilltokens",
            "tokensin",
            "isl",
            "usageprompttokens",
            "usageinputtokens",
            "genaiusageinputtokens",
            "genaiusageprompttokens",
            "attributesgenaiusageinputtokens",
            "attributesgenaiusageprompttokens",
        ],
    ),
    (
        Meaning::Output,
        &[
            "outputtokens",
            "completiontokens",
            "generatedtokens",
            "responsetokens",
            "outputlength",
            "completionlength",
            "outputlen",
            "numdecodetokens",
            "tokensout",
            "osl",
            "usagecompletiontokens",
            "usageoutputtokens",
            "genaiusageoutputtokens",
            "genaiusagecompletiontokens",
            "attributesgenaiusageoutputtokens",
            "attributesgenaiusagecompletiontokens",
        ],
    ),
    (Meaning::Cached, &[]),
    (Meaning::CacheRead, &[]),
    (Meaning::CacheWrite, &[]),
    (Meaning::Written, &[]),
    (
        Meaning::Reasoning,
        &[
            "reasoningtokens",
            "usagereasoningtokens",
            "genaiusagereasoningoutputtokens",
            "usagecompletiontokensdetailsreasoningtokens",
            "usageoutputtokensdetailsreasoningtokens",
        ],
    ),
    (Meaning::Total, &["totaltokens", "usagetotaltokens"]),
    (
        Meaning::Ttft,
        &["ttft", "timetofirsttoken", "firsttokenlatency"],
    ),
    (
        Meaning::E2e,
        &[
            "e2e",
            "e2elatency",
            "requestlatency",
            "totallatency",
            "totaltime",
            "latency",
            "duration",
        ],
    ),
    (Meaning::Class, &["class", "workload", "logtype"]),
    (
        Meaning::Model,
        &[
            "model",
            "modelname",
            "genairequestmodel",
            "attributesgenairequestmodel",
        ],
    ),
    (
        Meaning::Replica,
        &["podname", "pod", "upstreamhost", "workerid", "instanceid"],
    ),
    (Meaning::Stream, &["stream"]),
    (
        Meaning::Session,
        &[
            "session",
            "sessionid",
            "conversationid",
            "genaiconversationid",
        ],
    ),
    (Meaning::Images, &["numimages"]),
    (Meaning::Priority, &[]),
    (Meaning::BlockIds, &["hashids"]),
    (
        Meaning::Id,
        &["chatid", "messageid", "responseid", "requestid"],
    ),
    (Meaning::Parent, &["parentchatid"]),
    (
        Meaning::Status,
        &[
            "statuscode",
            "httpstatus",
            "httpstatuscode",
            "responsecode",
            "status",
        ],
    ),
    (
        Meaning::Call,
        &[
            "calltype",
            "genaioperationname",
            "attributesgenaioperationname",
        ],
    ),
    (
        Meaning::Requests,
        &[
            "nummodelrequests",
            "numrequests",
            "nrequests",
            "requestcount",
            "totalrequests",
            "apirequests",
            "successfulrequests",
            "requests",
            "numcalls",
            "callcount",
            "totalcalls",
            "calls",
            "count",
        ],
    ),
];

/// Columns that count shared prompt tokens. They are not used, because they do not say which
/// requests share them.
pub const PREFIX_NAMES: [&str; 5] = [
    "prefixlen",
    "prefixlength",
    "prefixtokens",
    "sharedprefixlen",
    "sharedtokens",
];
