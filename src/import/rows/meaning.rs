//! What a column of a log can mean.

use crate::keyword::keywords;

keywords! {
    Meaning, "column" {
        Time = "time",
        Input = "input",
        Output = "output",
        Cached = "cached",
        /// Tokens read from the cache and written to it, which the input count leaves out.
        CacheRead = "cache_read",
        CacheWrite = "cache_write",
        /// Tokens written to the cache, which the input count may include.
        Written = "written",
        Reasoning = "reasoning",
        Total = "total",
        Ttft = "ttft",
        E2e = "e2e",
        Class = "class",
        Model = "model",
        Replica = "replica",
        Stream = "stream",
        Session = "session",
        Images = "images",
        Priority = "priority",
        BlockIds = "hash_ids",
        Id = "id",
        Parent = "parent",
        Status = "status",
        /// The kind of call, where a log has more than text generation.
        Call = "call",
        /// How many requests a row stands for.
        Requests = "requests",
    }
}
