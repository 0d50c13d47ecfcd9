"""Text from a model. sampling.py holds the rule, and engine.py the loop that applies it."""
