"""The results of deterministic work, stored on disk and mapped into memory."""
