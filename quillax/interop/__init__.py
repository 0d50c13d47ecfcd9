"""Other libraries' models in, and ours out. names.py and families.py are the tables."""
