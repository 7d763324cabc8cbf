"""From the records in users' files to tokenised documents."""
