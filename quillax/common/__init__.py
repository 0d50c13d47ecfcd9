"""Small plumbing that every other package uses."""
