// scrubbed
