"""`packtrain report`: one HTML page of charts."""
