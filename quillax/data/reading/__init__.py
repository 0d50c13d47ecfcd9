"""From paths to documents and records, in the formats that people keep them in."""
