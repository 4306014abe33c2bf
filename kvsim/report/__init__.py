"""Renders plain data as text, pages, figures and files."""
