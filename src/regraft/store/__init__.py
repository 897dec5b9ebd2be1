"""Bytes on disk: headers, checkpoints, hashes, staging and receipts."""
