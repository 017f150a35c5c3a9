"""`uniqueItems`, which no grammar can express, as a constraint around the grammar."""
