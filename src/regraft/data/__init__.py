"""The files that people type or export: tables, text and lists of tokens."""
