"""What a notebook calls: trials against a reference, their tables, and the verdict."""
