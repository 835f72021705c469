"""What a `TableWeight` does with torch's operators."""
