"""`uniqueItems`, which no grammar can express, as a constraint beside the grammar."""
