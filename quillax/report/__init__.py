"""Figures and a page about runs. figures.py decides what is shown, and drawing.py how."""
