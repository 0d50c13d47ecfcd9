"""Token ids on disk: preparing them, verifying them and reading them back."""
