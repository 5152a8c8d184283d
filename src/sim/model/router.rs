//! How requests are spread over replicas.

use crate::keyword::keywords;

keywords! {
    Router, "router" {
        RoundRobin = "round-robin",
        /// Sends a request to the replica with the fewest open requests.
        LeastLoaded = "least-loaded",
        /// Sends a request to the replica with the least to prefill and to hold, once its cache is
        /// counted, as Dynamo's KV router does.
        Prefix = "prefix",
    }
}

#[derive(Clone, Copy, Debug)]
pub struct ModelledFleet {
    pub replicas: u32,
    pub router: Router,
}
