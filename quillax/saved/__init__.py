"""The run folder: everything needed to use or resume a model. docs/formats.md specifies it."""
