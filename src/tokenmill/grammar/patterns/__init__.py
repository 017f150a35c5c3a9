"""The regular expressions of JSON schemas, in the forms that llguidance takes."""
