"""A look at what a model is fed, and at what it does with it."""
