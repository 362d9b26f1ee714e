"""The wire contract: messages, subjects, limits and legal transitions."""
