"""Making the same name, row and label mean the same thing in every input, before any arithmetic."""
