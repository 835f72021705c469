"""Dynamic tables: a row for any int64."""
