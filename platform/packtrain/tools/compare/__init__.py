"""`packtrain compare`: runs and logs on equal terms."""
