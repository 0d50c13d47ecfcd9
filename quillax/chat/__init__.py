"""Chat formats: from a record to messages, and from messages to token ids through a template."""
