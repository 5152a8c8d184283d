//! Which columns a command reads.

/// Which of the large list columns a command needs.
#[derive(Clone, Copy, Debug)]
pub struct Detail {
    pub gaps: bool,
    /// Whether to read the prefix hashes, and the other columns that a comparison does not need.
    pub prefix_hashes: bool,
}

impl Detail {
    pub const ALL: Self = Self {
        gaps: true,
        prefix_hashes: true,
    };

    pub fn includes(self, column: &str) -> bool {
        match column {
            "gaps_us" => self.gaps,
            // What only a replay or a copy has a use for goes with the hashes.
            "prefix_hashes" | "part_bytes" | "image_widths" | "image_heights" | "reply_hash"
            | "block_tokens" | "parent_id" | "structured" | "reasoning_tokens"
            | "first_text_us" | "adapter" | "base64" | "dimensions" | "reply_keys"
            | "parent_keys" | "agent_hash" | "parent_agent_hash" | "cache_marks"
            | "grammar_field" | "grammar_bytes" | "grammar_hash" | "video_widths"
            | "video_heights" => self.prefix_hashes,
            _ => true,
        }
    }
}
